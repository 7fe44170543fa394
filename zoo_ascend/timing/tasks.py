"""The cycles of one task. A core's pipes work at once, and wait for each other only at sync ops."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass

from zoo_ascend.leaves import GLOBAL_MEMORY, L0A, L0C, Leaf, Tile, TileOp
from zoo_core.ops import chip

# PyPTO's numbers for the pipes.
SCALAR, VECTOR, CUBE, TO_L0, LOAD, STORE, FROM_L0C = 0, 1, 2, 3, 4, 5, 10

LOAD_BYTES_PER_CYCLE, LOAD_LATENCY = 95.7, 1400
STORE_BYTES_PER_CYCLE, STORE_LATENCY = 76, 300
GATHER_CYCLES_PER_ROW = 50
CUBE_START, CUBE_RATES = 21, {1: 8192, 2: 4096, 4: 1024}  # multiply-adds a cycle, by element size
TO_L0_START, L0A_BYTES_PER_CYCLE, L0B_BYTES_PER_CYCLE = 25, 256, 128
VECTOR_START, VECTOR_BYTES_PER_CYCLE = 25, 128

_GATHERS = ("GATHER", "GATHER_IN_UB", "GATHER_IN_L1")
_ALIASES = ("VIEW", "VIEW_TYPE", "ASSEMBLE", "RESHAPE")  # these only rename memory
_ON_THE_SCALAR_PIPE = ("SCATTER", "SCATTER_ELEMENT")


@dataclass(frozen=True)
class TaskCost:
    cycles: int
    moved: Counter[int | None]  # bytes to and from global memory, by the task's operand


@dataclass(frozen=True)
class _Step:
    pipe: int
    cycles: float  # for which it holds the pipe
    latency: int = 0  # after which its result is there
    port: int | None = None
    bytes: int = 0


def time_task(leaf: Leaf) -> TaskCost:
    free: dict[int, float] = defaultdict(float)  # when each pipe can start its next op
    done: dict[int, float] = defaultdict(float)  # when all that it has started is finished
    flags: dict[tuple[int, int, int], float] = {}
    moved: Counter[int | None] = Counter()
    for op in leaf:
        setter, waiter, _ = op.flag
        if op.opcode == "SYNC_SRC":
            flags[op.flag] = max(free[SCALAR], free[setter], done[setter])
        elif op.opcode == "SYNC_DST":
            free[waiter] = max(free[waiter], flags.get(op.flag, 0))
        elif op.opcode == "BAR.ALL":
            free[SCALAR] = max([0, *free.values(), *done.values()])
        elif step := _step(op):
            # The scalar pipe issues every op, so all wait while it does.
            free[step.pipe] = max(free[step.pipe], free[SCALAR]) + step.cycles
            done[step.pipe] = max(done[step.pipe], free[step.pipe] + step.latency)
            if step.bytes:
                moved[step.port] += step.bytes
    return TaskCost(math.ceil(max(done.values(), default=0)), moved)


def _step(op: TileOp) -> _Step | None:
    on_core = [tile for tile in op.inputs + op.outputs if tile.memory != GLOBAL_MEMORY]
    if not on_core or not op.outputs or op.opcode in _ALIASES or op.opcode.endswith("ALLOC"):
        return None
    result = op.outputs[0]
    if result.memory == GLOBAL_MEMORY:
        return _store(on_core[0], result)
    if op.inputs and op.inputs[0].memory == GLOBAL_MEMORY:
        return _load(op.inputs[0], result, op.opcode in _GATHERS)
    if result.memory == L0C:
        m, k, n = (_padded(size) for size in (*op.inputs[0].shape[-2:], result.shape[-1]))
        return _Step(CUBE, CUBE_START + m * k * n / CUBE_RATES[op.inputs[0].dtype.itemsize])
    if op.opcode.startswith("L1_TO_"):
        rate = L0A_BYTES_PER_CYCLE if result.memory == L0A else L0B_BYTES_PER_CYCLE
        return _Step(TO_L0, TO_L0_START + result.bytes / rate)
    if on_core[0].memory == L0C:  # a product that goes straight into another matmul
        return _Step(FROM_L0C, result.bytes / STORE_BYTES_PER_CYCLE, STORE_LATENCY)
    size = max(tile.bytes for tile in (*op.inputs, result) if tile.memory != GLOBAL_MEMORY)
    pipe = SCALAR if op.opcode in _ON_THE_SCALAR_PIPE else VECTOR
    return _Step(pipe, VECTOR_START + size / VECTOR_BYTES_PER_CYCLE)


def _load(source: Tile, tile: Tile, gathers: bool) -> _Step:
    cycles = tile.bytes / LOAD_BYTES_PER_CYCLE
    if gathers:
        cycles = max(cycles, GATHER_CYCLES_PER_ROW * math.prod(tile.shape[:-1]))
    return _Step(LOAD, cycles, LOAD_LATENCY, source.port, tile.bytes)


def _store(tile: Tile, target: Tile) -> _Step:
    size = tile.elements * target.dtype.itemsize  # a product is narrowed on its way out
    pipe = FROM_L0C if tile.memory == L0C else STORE
    return _Step(pipe, size / STORE_BYTES_PER_CYCLE, STORE_LATENCY, target.port, size)


def _padded(size: int) -> int:
    return -(-size // chip.CUBE_EDGE) * chip.CUBE_EDGE
