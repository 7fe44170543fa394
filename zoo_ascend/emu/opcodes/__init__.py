"""What each opcode computes. Where PyPTO's docs and its interpreter differ, the docs win."""

from zoo_ascend.emu.opcodes import casts, elementwise, indexing, matmul, quantization, shapes
from zoo_ascend.emu.opcodes.elementwise import POINTWISE, REDUCTIONS
from zoo_ascend.emu.opcodes.table import SHAPED, implementation

__all__ = [
    "POINTWISE",
    "REDUCTIONS",
    "SHAPED",
    "casts",
    "elementwise",
    "implementation",
    "indexing",
    "matmul",
    "quantization",
    "shapes",
]
