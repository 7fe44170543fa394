"""The kernels that only DeepSeek V3 and V3.2 need."""
