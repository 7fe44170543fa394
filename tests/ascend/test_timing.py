"""The measure's rules, on tasks and stitches that are small enough to work out on paper."""

from collections import Counter

import pytest
import torch
from support import racy

import zoo_core
from zoo_ascend import stitching
from zoo_ascend.graph.adapter import process
from zoo_ascend.leaves import GLOBAL_MEMORY, L0A, L0C, Tile, TileOp, buffer_use
from zoo_ascend.stitching import Task
from zoo_ascend.timing.stitches import schedule, time_stitches
from zoo_ascend.timing.tasks import LOAD, STORE, VECTOR, TaskCost, time_task

UB, L1, L0B = 0, 1, 3
F32, BF16, INT8 = torch.float32, torch.bfloat16, torch.int8


def tile(memory, *shape, dtype=F32, port=None, allocation=0):
    return Tile(memory, shape, dtype, port, allocation, torch.Size(shape).numel() * dtype.itemsize)


def op(opcode, *tiles):
    return TileOp(opcode, tiles[:-1], tiles[-1:])


def sync(setter, waiter):
    return [TileOp(opcode, flag=(setter, waiter, 0)) for opcode in ("SYNC_SRC", "SYNC_DST")]


def product(dtype):
    left, right = tile(L0A, 8, 64, dtype=dtype), tile(L0B, 64, 256, dtype=dtype)
    return op("A_MUL_B", left, right, tile(L0C, 8, 256))


MEMORY, ROWS = tile(GLOBAL_MEMORY, -1, 957, port=0), tile(UB, 10, 957)  # 400 cycles to load
COPY_IN, EXP = op("COPY_IN", MEMORY, ROWS), op("EXP", tile(UB, 32, 100), tile(UB, 32, 100))
COPY_OUT = op("COPY_OUT", tile(UB, 19, 100), tile(GLOBAL_MEMORY, -1, 100, dtype=BF16, port=1))


@pytest.mark.parametrize(
    ("leaf", "cycles"),
    [
        ([COPY_IN], 400 + 1400),
        ([COPY_IN] * 3, 3 * 400 + 1400),  # their waits overlap
        ([COPY_IN, EXP], 1800),  # with no sync op, nothing waits
        ([COPY_IN, *sync(LOAD, VECTOR), EXP], 1800 + 125),
        ([COPY_IN, *sync(LOAD, VECTOR), COPY_IN, EXP], 2200),  # the second load is hidden
        ([COPY_IN, TileOp("BAR.ALL"), COPY_IN], 2 * 1800),
        ([EXP, *sync(VECTOR, STORE), COPY_OUT], 125 + 50 + 300),
        ([op("GATHER_IN_UB", MEMORY, tile(UB, 10, 8))], 10 * 50 + 1400),
        ([op("L1_TO_L0A", tile(L1, 64, 64), tile(L0A, 16, 64))], 25 + 16),
        ([op("L1_TO_L0B", tile(L1, 64, 64), tile(L0B, 16, 64))], 25 + 32),
        ([product(BF16)], 21 + 64),
        ([product(INT8)], 21 + 32),
        ([product(F32)], 21 + 256),
    ],
)
def test_a_tasks_cycles(leaf, cycles):
    assert time_task(leaf).cycles == cycles


def test_a_store_moves_bytes_of_the_stored_type():
    assert time_task([COPY_IN, COPY_IN, COPY_OUT]).moved == {0: 2 * 38_280, 1: 3800}


def test_a_buffer_holds_a_tile_from_its_first_use_to_its_last():
    a, b, c = (tile(UB, 256, allocation=number) for number in range(3))
    leaf = [op("COPY_IN", MEMORY, a), op("EXP", a, b), op("EXP", b, c)]
    assert buffer_use([leaf])["vector"] == 2048
    assert buffer_use([leaf, [*leaf, op("ADD", a, c, c)]])["vector"] == 3072


COSTS = {0: TaskCost(10_000, Counter({0: 768 * 2640}))}


def task(kind, *successors, operand="x"):
    return Task(0, kind, successors, (operand,))


@pytest.mark.parametrize(
    ("tasks", "cycles"),
    [
        ([task("cube")], 200 + 10_000 + 240),
        ([task("cube")] * 24, 4 * 200 + 10_000 + 240 + 3 * 40),  # four rounds of six schedulers
        ([task("cube", 1), task("vector")], 2 * 10_440 + 390),
        ([task("cube", 1), task("hub", 2), task("vector")], 2 * 10_440 + 2 * 390),
    ],
)
def test_a_stitchs_schedule(tasks, cycles):
    assert schedule(dict(enumerate(tasks)), COSTS)[0] == cycles


@pytest.mark.parametrize(("kind", "cores"), [("cube", 24), ("vector", 48)])
def test_one_task_more_than_the_cores_takes_a_second_wave(kind, cores):
    full, over = (schedule(dict(enumerate([task(kind)] * n)), COSTS) for n in (cores, cores + 1))
    assert full[0] < 20_000 < over[0]
    assert len({span.core for span in over[1]}) == cores


def test_the_memory_bound_is_each_stitchs_own():
    streaming = dict(enumerate([task("cube", operand="weights")] * 24))
    touches = {"weights": 24 * 768 * 2640, "x": 768 * 2640}
    first, second, third = time_stitches([streaming, *[{0: task("cube")}] * 2], COSTS, touches)
    assert first.cycles == 24 * 2640
    assert second.memory_cycles == third.memory_cycles == (2640 + 768) / 2
    assert second.cycles == 10_440 + 18 * 1800


def test_a_control_flow_run_that_stalls_is_tried_again(monkeypatch, tmp_path):
    def stalls_once(*args, honest=process.run_control_flow):
        if not (tmp_path / "stalled").exists():
            (tmp_path / "stalled").touch()
            while True:
                pass
        honest(*args)

    monkeypatch.setattr(stitching, "_STALL_SECONDS", 0.2)
    monkeypatch.setattr(process, "run_control_flow", stalls_once)
    kernel, arguments = racy.write_after_read(safe=True)
    assert zoo_core.profile(kernel, *arguments).stitches == 2
    assert (tmp_path / "stalled").exists()
