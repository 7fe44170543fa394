"""Measure what a validation exercised, by the kernel's file and line."""
