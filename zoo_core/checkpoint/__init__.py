"""Configs, safetensors and synthetic weights."""
