"""The cycles of a move between global memory and a core.

A move is made of bursts, each of which is a run of adjacent bytes.
"""

import math
from dataclasses import dataclass

import numpy as np

from zoo_ascend.leaves import L0C, VECTOR_BUFFER, Tile
from zoo_core.ops import chip

GATHER_CYCLES_PER_ROW = 50  # assumed: the scalar pipe reads each index, and starts a move

# Both are fitted, to the ReLU and the addition of `calibration.fitted_kernels`.
VECTOR_BURST_CYCLES = 8  # of the core's own pipe
SHARED_BURST_CYCLES = 0.25  # of the memory system, which all cores share


@dataclass(frozen=True)
class _Table:
    """The cycles of one move, by its size in KiB, as Ascend/mskpp measured them on a 910B1."""

    cycles_by_size: dict[int, int]

    def cycles(self, size: int) -> float:
        sizes, cycles = zip(*self.cycles_by_size.items(), strict=True)
        return float(np.interp(size / 1024, sizes, cycles)) * max(size / 1024 / sizes[-1], 1)


_TO_VECTOR = _Table({4: 291, 6: 312, 22: 509, 32: 712, 143: 3134})
_FROM_VECTOR = _Table({1: 151, 8: 237, 24: 385, 64: 992})
_TO_L1 = _Table({1: 173, 8: 237, 32: 373, 64: 623, 128: 945, 512: 3356})
_TO_L1_AS_NZ = _Table({4: 781, 32: 784, 96: 1040, 192: 1613})  # it rearranges rows on the way
_FROM_L0C = _Table({1: 83, 8: 85, 24: 202, 128: 1117})


@dataclass(frozen=True)
class Move:
    bytes: int
    burst_bytes: int
    cycles: float  # of the core's pipe
    burst_cycles: float  # of the memory system, beyond what its bytes take


def move(tile: Tile, tensor: Tile, *, loads: bool, by_row: bool, is_nz: bool) -> Move:
    """Of a core's `tile`, from or to a global `tensor`. A gather or a scatter moves `by_row`."""
    itemsize, rows = tensor.dtype.itemsize, math.prod(tile.shape[:-1])
    # A tile's rows are padded in the core, and a product is narrowed on its way out.
    columns = min(tile.shape[-1], tensor.row_stride) if tensor.row_stride > 0 else tile.shape[-1]
    size, on_vector = rows * columns * itemsize, tile.memory == VECTOR_BUFFER
    # A vector core makes a burst of each row. A cube core joins rows that are adjacent.
    is_one_run = not (on_vector or by_row) and (is_nz or columns == tensor.row_stride)
    bursts = 1 if is_one_run else rows
    if on_vector:
        table = _TO_VECTOR if loads else _FROM_VECTOR
    else:
        table = _FROM_L0C if tile.memory == L0C else _TO_L1 if is_nz else _TO_L1_AS_NZ
    burst = size // bursts
    cycles = max(table.cycles(size), bursts * (GATHER_CYCLES_PER_ROW if by_row else 0))
    shared = bursts * (-burst % chip.L2_LINE_BYTES) / chip.L2_BYTES_PER_CYCLE
    if on_vector:
        cycles = max(cycles, bursts * VECTOR_BURST_CYCLES)
        shared += bursts * SHARED_BURST_CYCLES
    return Move(size, burst, cycles, shared)
