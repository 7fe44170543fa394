"""Studying a model with no weights: compiling it, profiling it, and describing it."""
