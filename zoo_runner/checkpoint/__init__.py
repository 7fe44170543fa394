"""Safetensors, tokenizers, the hub and synthetic weights."""
