"""The kernels that only Qwen3.5 needs."""
