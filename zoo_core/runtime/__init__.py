"""A plugin on a platform: checkpoints, launching, the engine and ranks."""
