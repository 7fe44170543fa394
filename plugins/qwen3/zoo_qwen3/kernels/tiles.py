"""Qwen3's tile choices. `zoo profile` shows what a change does."""

QK_TILE_ELEMENTS = 4096
"""16 KB of FP32. The rotation keeps several tiles alive at once in the 192 KB vector buffer."""

DECODE_PAGES_PER_TASK = 13
"""Qwen3-14B has five query heads for each key head. Their scores over 13 pages fill a tile."""
