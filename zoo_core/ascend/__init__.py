"""The chip, and the platforms that run kernels for it. Nothing here knows a model."""
