"""Qwen3's tile choices. `zoo profile` shows what a change does."""

QK_TILE_ELEMENTS = 8192
"""32 KB of FP32. The rotation keeps several tiles alive at once in the 192 KB vector buffer."""
