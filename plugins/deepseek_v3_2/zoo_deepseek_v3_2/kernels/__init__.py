"""The kernels that only DeepSeek V3.2 needs."""
