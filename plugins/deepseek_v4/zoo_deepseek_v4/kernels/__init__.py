"""The kernels that only DeepSeek V4 needs."""
