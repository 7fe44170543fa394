"""The cycles of one task. A core's pipes work at once, and wait for each other only at sync ops."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from zoo_ascend.leaves import GLOBAL_MEMORY, L0A, L0C, Leaf, TileOp
from zoo_ascend.timing.instructions import vector_cycles
from zoo_ascend.timing.moves import Move, move
from zoo_core.ops import chip

# PyPTO's numbers for the pipes.
SCALAR, VECTOR, CUBE, TO_L0, LOAD, STORE, FROM_L0C = 0, 1, 2, 3, 4, 5, 10
PIPE_NAMES = {
    LOAD: "load",
    TO_L0: "l1_to_l0",
    CUBE: "cube",
    VECTOR: "vector",
    SCALAR: "scalar",
    **dict.fromkeys((STORE, FROM_L0C), "store"),
}

LOAD_LATENCY, STORE_LATENCY = 1400, 300
CUBE_START, CUBE_RATES = 21, {1: 8192, 2: 4096, 4: 1024}  # multiply-adds a cycle, by element size
TO_L0_START, L0A_BYTES_PER_CYCLE, L0B_BYTES_PER_CYCLE = 25, 256, 128
L0C_TO_L1_BYTES_PER_CYCLE = 76

_BY_ROW = ("GATHER", "GATHER_IN_UB", "GATHER_IN_L1", "INDEX_OUTCAST", "INDEX_PUT")
_ALIASES = ("VIEW", "VIEW_TYPE", "ASSEMBLE", "RESHAPE")  # these only rename memory
_ON_THE_SCALAR_PIPE = ("SCATTER", "SCATTER_ELEMENT")


@dataclass(frozen=True)
class Step:
    """What one op of a task costs."""

    pipe: int
    cycles: float  # for which it holds the pipe
    latency: int = 0  # after which its result is there
    move: Move | None = None  # if it is to or from global memory
    port: int | None = None  # the operand that it moves, or None for a spill


@dataclass(frozen=True)
class TaskCost:
    cycles: int  # with the memory system to itself
    moved: Counter[int | None]  # bytes to and from global memory, by the task's operand
    burst_cycles: float = 0
    steps: dict[str, list[Step]] = field(default_factory=dict)  # by source line
    source: str = ""  # the line that keeps its pipes busy for longest


def time_task(leaf: Leaf) -> TaskCost:
    free: dict[int, float] = defaultdict(float)  # when each pipe can start its next op
    done: dict[int, float] = defaultdict(float)  # when all that it has started is finished
    flags: dict[tuple[int, int, int], float] = {}
    moved: Counter[int | None] = Counter()
    steps: dict[str, list[Step]] = defaultdict(list)
    burst_cycles = 0.0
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
            steps[op.source].append(step)
            if step.move:
                moved[step.port] += step.move.bytes
                burst_cycles += step.move.burst_cycles
    source = max(steps, key=lambda line: sum(step.cycles for step in steps[line]), default="")
    cycles = math.ceil(max(done.values(), default=0))
    return TaskCost(cycles, moved, burst_cycles, dict(steps), source)


def _step(op: TileOp) -> Step | None:
    on_core = [tile for tile in op.inputs + op.outputs if tile.memory != GLOBAL_MEMORY]
    if not on_core or not op.outputs or op.opcode in _ALIASES or op.opcode.endswith("ALLOC"):
        return None
    result, by_row = op.outputs[0], op.opcode in _BY_ROW
    if result.memory == GLOBAL_MEMORY:
        store = move(on_core[0], result, loads=False, by_row=by_row, is_nz=op.is_nz)
        pipe = FROM_L0C if on_core[0].memory == L0C else STORE
        return Step(pipe, store.cycles, STORE_LATENCY, store, result.port)
    if op.inputs and op.inputs[0].memory == GLOBAL_MEMORY:
        load = move(result, op.inputs[0], loads=True, by_row=by_row, is_nz=op.is_nz)
        return Step(LOAD, load.cycles, LOAD_LATENCY, load, op.inputs[0].port)
    if result.memory == L0C:
        m, k, n = (_padded(size) for size in (*op.inputs[0].shape[-2:], result.shape[-1]))
        return Step(CUBE, CUBE_START + m * k * n / CUBE_RATES[op.inputs[0].dtype.itemsize])
    if op.opcode.startswith("L1_TO_"):
        rate = L0A_BYTES_PER_CYCLE if result.memory == L0A else L0B_BYTES_PER_CYCLE
        return Step(TO_L0, TO_L0_START + result.bytes / rate)
    if on_core[0].memory == L0C:  # a product that goes straight into another matmul
        return Step(FROM_L0C, result.bytes / L0C_TO_L1_BYTES_PER_CYCLE, STORE_LATENCY)
    return Step(SCALAR if op.opcode in _ON_THE_SCALAR_PIPE else VECTOR, vector_cycles(op))


def _padded(size: int) -> int:
    return -(-size // chip.CUBE_EDGE) * chip.CUBE_EDGE
