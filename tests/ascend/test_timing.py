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
from zoo_ascend.timing.collectives import all_reduce_cycles, collective_floor_cycles
from zoo_ascend.timing.launch import TimedLaunch
from zoo_ascend.timing.schedule import Demand, schedule
from zoo_ascend.timing.stitches import BODY_CYCLES, LAUNCH_CYCLES, time_stitches
from zoo_ascend.timing.tasks import LOAD, STORE, VECTOR, TaskCost, time_task

UB, L1, L0B = 0, 1, 3
F32, BF16, INT8 = torch.float32, torch.bfloat16, torch.int8


def tile(memory, *shape, dtype=F32, port=None, allocation=0):
    size = torch.Size(shape).numel() * dtype.itemsize
    return Tile(memory, shape, dtype, port, allocation, size, shape[-1])


def op(opcode, *tiles):
    return TileOp(opcode, tiles[:-1], tiles[-1:])


def sync(setter, waiter):
    return [TileOp(opcode, flag=(setter, waiter, 0)) for opcode in ("SYNC_SRC", "SYNC_DST")]


def product(dtype):
    left, right = tile(L0A, 8, 64, dtype=dtype), tile(L0B, 64, 256, dtype=dtype)
    return op("A_MUL_B", left, right, tile(L0C, 8, 256))


MEMORY, ROWS = tile(GLOBAL_MEMORY, -1, 1024, port=0), tile(UB, 8, 1024)  # 712 cycles to load
COPY_IN, EXP = op("COPY_IN", MEMORY, ROWS), op("EXP", tile(UB, 32, 100), tile(UB, 32, 100))
COPY_OUT = op("COPY_OUT", tile(UB, 4, 1024), tile(GLOBAL_MEMORY, -1, 1024, dtype=BF16, port=1))
NARROW, WIDE = tile(UB, 1024, 8), tile(UB, 8, 1024)


@pytest.mark.parametrize(
    ("leaf", "cycles"),
    [
        ([COPY_IN], 712 + 1400),
        ([COPY_IN] * 3, 3 * 712 + 1400),  # their waits overlap
        ([COPY_IN, EXP], 2112),  # with no sync op, nothing waits
        ([COPY_IN, *sync(LOAD, VECTOR), EXP], 2112 + 125),
        ([COPY_IN, *sync(LOAD, VECTOR), COPY_IN, EXP], 2112 + 712),  # the EXP is hidden
        ([COPY_IN, TileOp("BAR.ALL"), COPY_IN], 2 * 2112),
        ([EXP, *sync(VECTOR, STORE), COPY_OUT], 125 + 237 + 300),
        ([op("COPY_IN", MEMORY, NARROW)], 1024 * 8 + 1400),  # the same bytes, in short bursts
        ([op("GATHER_IN_UB", MEMORY, tile(UB, 10, 8))], 10 * 50 + 1400),
        ([op("MULS", WIDE, WIDE)], 25 + 128),
        ([op("DIV", WIDE, WIDE, WIDE)], 25 + 512),
        ([op("ROWSUM_SINGLE", WIDE, tile(UB, 8, 8))], 25 + 240 + 25),
        ([op("WHERE_TT", NARROW, NARROW)], 1024 * 4 * 25 + 4 * 128),  # row by row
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
    assert time_task([COPY_IN, COPY_IN, COPY_OUT]).moved == {0: 2 * 32_768, 1: 8192}


@pytest.mark.parametrize(
    ("memory", "stride", "cycles"),
    [(L1, 64, 0), (L1, 1024, 64 * 256 / 2640), (UB, 64, 64 * (256 / 2640 + 0.25))],
)
def test_short_bursts_take_whole_lines_unless_a_cube_core_joins_them(memory, stride, cycles):
    load = op("COPY_IN", tile(GLOBAL_MEMORY, -1, stride, port=0), tile(memory, 64, 64))
    assert time_task([load]).burst_cycles == pytest.approx(cycles)


def test_a_buffer_holds_a_tile_from_its_first_use_to_its_last():
    a, b, c = (tile(UB, 256, allocation=number) for number in range(3))
    leaf = [op("COPY_IN", MEMORY, a), op("EXP", a, b), op("EXP", b, c)]
    assert buffer_use([leaf])["vector"] == 2048
    assert buffer_use([leaf, [*leaf, op("ADD", a, c, c)]])["vector"] == 3072


COSTS = {0: TaskCost(10_000, Counter({0: 768 * 2640}))}


def task(kind, *successors, operand="x"):
    return Task(0, kind, successors, (operand,))


def scheduled(tasks, memory=0):
    return schedule(
        dict(enumerate(tasks)), dict.fromkeys(range(len(tasks)), Demand(10_000, memory))
    )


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
    assert scheduled(tasks).cycles == cycles


@pytest.mark.parametrize(("kind", "cores"), [("cube", 24), ("vector", 48)])
def test_one_task_more_than_the_cores_takes_a_second_wave(kind, cores):
    full, over = (scheduled([task(kind)] * n) for n in (cores, cores + 1))
    assert full.cycles < 20_000 < over.cycles
    assert len({span.core for span in over.spans.values()}) == cores


def test_serial_work_does_not_hide_under_the_memory_bound():
    streaming = [task("cube")] * 24
    alone = scheduled(streaming, memory=5000).cycles
    after_a_norm = scheduled([task("vector", *range(1, 25)), *streaming], memory=5000)
    assert alone == pytest.approx(24 * 5000, abs=2000)
    assert after_a_norm.cycles > alone + 10_000
    assert after_a_norm.critical_path[0] == 0


def test_a_stitch_waits_for_its_barrier_and_for_the_control_cpu():
    stitches = [dict(enumerate([task("cube", operand="weights")] * 24)), *[{0: task("cube")}] * 2]
    touches = {"weights": 24 * 768 * 2640, "x": 768 * 2640}
    first, second, third = times = time_stitches(stitches, [2, 1, 100], COSTS, touches)
    assert (first.start, first.memory_cycles) == (LAUNCH_CYCLES + 2 * BODY_CYCLES, 24 * 2640)
    assert second.memory_cycles == third.memory_cycles == (2640 + 768) / 2
    assert (second.start, second.control_cycles) == (first.end + 10_000, 0)
    assert third.start == LAUNCH_CYCLES + 103 * BODY_CYCLES
    launch = TimedLaunch(stitches, times, COSTS, "kernel.py:1")
    assert sum(part.cycles for part in launch.critical_path()) == launch.cycles == third.end
    assert launch.bound() == "control"


@pytest.mark.parametrize(
    ("ranks", "microseconds", "floor"),
    [(2, 10 + 1 + 100, 10), (8, 10 + 3 + 200 / 7, 10), (16, 10 + 12 + 224, 78.4)],
)
def test_an_all_reduce_of_1960_kb(ranks, microseconds, floor):
    assert all_reduce_cycles(1_960_000, ranks) == pytest.approx(1800 * microseconds, abs=1)
    assert collective_floor_cycles(1_960_000, ranks) == pytest.approx(1800 * floor, abs=1)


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
