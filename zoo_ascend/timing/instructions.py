"""The cycles of an op on a vector core.

The rates are bytes a cycle, as Ascend/mskpp measured each instruction on a 910B1. Which
instructions an op is made of is from PyPTO's `tileop/vector`.
"""

import math

from zoo_ascend.leaves import GLOBAL_MEMORY, TileOp

START_CYCLES = 25  # assumed: an instruction waits for the one before it to drain
_REPEAT_BYTES = 256  # what an instruction takes at a time
_TWO_OPERANDS, _ONE_OPERAND, _DIVISION, _GATHER, _SORT = 128, 256, 64, 21, 15.6
_RATES = {
    **dict.fromkeys(("ADDS", "SUBS", "MULS", "MAXS", "MINS", "ABS", "NEG", "RELU"), _ONE_OPERAND),
    **dict.fromkeys(("CAST", "EXPAND", "VEC_DUP", "BRCB", "REGISTER_COPY"), _ONE_OPERAND),
    **dict.fromkeys(("RECIPROCAL", "RSQRT", "LRELU", "BITWISENOT"), _ONE_OPERAND),
    **dict.fromkeys(("DIV", "DIVS"), _DIVISION),
    "GATHER_ELEMENT": _GATHER,
}
_HALF_AS_QUICK_IN_FP16 = ("EXP", "LN", "SQRT")
_REDUCTION_RATES = {"ROWSUM_SINGLE": 85, "ROWMAX_SINGLE": 36.6, "ROWMIN_SINGLE": 36.6}
# These go one row at a time, in pieces, with so many instructions for each piece.
_BY_ROW = {"CMP": 5, "CMPS": 5, "LOGICALNOT": 6, "LOGICALAND": 6}
_BY_ROW |= {"WHERE_TT": 4, "WHERE_TS": 5, "WHERE_ST": 5, "WHERE_SS": 6}
_PIECE_ELEMENTS = 1024
_SORTED_RUN, _MERGE_WAYS = 32, 4


def vector_cycles(op: TileOp) -> float:
    # Any later output is scratch space.
    tiles = [tile for tile in (*op.inputs, op.outputs[0]) if tile.memory != GLOBAL_MEMORY]
    tile = max(tiles, key=lambda tile: tile.bytes)
    rows = math.prod(tile.shape[:-1])
    if count := _BY_ROW.get(op.opcode):
        pieces = rows * math.ceil(tile.shape[-1] / _PIECE_ELEMENTS)
        size = tile.elements * max(tile.dtype.itemsize, 2)  # a BOOL is worked on as FP16
        return count * pieces * START_CYCLES + count * size / _ONE_OPERAND
    if "SORT" in op.opcode or op.opcode == "TOPK_MERGE":
        return _sort_cycles(op)
    starts = math.prod(tile.shape[:-2]) * START_CYCLES  # an instruction takes two axes
    if rate := _REDUCTION_RATES.get(op.opcode):  # each row is folded to one repeat, and reduced
        last = min(rows * _REPEAT_BYTES, tile.bytes)
        return starts + (tile.bytes - last) / _TWO_OPERANDS + rows * _REPEAT_BYTES / rate
    if op.opcode in _HALF_AS_QUICK_IN_FP16 and tile.dtype.itemsize == 2:
        return starts + tile.bytes / _DIVISION
    return starts + tile.bytes / _RATES.get(op.opcode, _TWO_OPERANDS)


def _sort_cycles(op: TileOp) -> float:
    """BITSORT makes short sorted runs of values with their indices, which the other ops merge."""
    first = op.inputs[0]
    size, passes = sum(tile.bytes for tile in op.inputs), 1
    if op.opcode != "BITSORT":
        size //= 2  # half of it is indices
    if op.opcode == "MRGSORT":
        runs = first.shape[-1] / 2 / _SORTED_RUN
        passes = max(math.ceil(math.log(runs, _MERGE_WAYS)), 1)
    return passes * (math.prod(first.shape[:-1]) * START_CYCLES + size / _SORT)
