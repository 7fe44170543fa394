"""Compare the kernels of a model with transformers, stage by stage."""
