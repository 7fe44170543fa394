"""Qwen3's own PyPTO code, and its tile choices."""
