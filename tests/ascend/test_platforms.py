import sys
from types import SimpleNamespace

import pytest
import torch

import zoo_core
from zoo_ascend import emu
from zoo_ascend.graph.adapter.process import SINCE_0_2_1
from zoo_ascend.graph.call import Call
from zoo_ascend.graph.child import run_in_child
from zoo_ascend.graph.recording import record
from zoo_ascend.platforms import select_platform
from zoo_core import ZooError

# isort: split
import pypto

F32, ANY = pypto.DT_FP32, pypto.DYNAMIC


@pypto.frontend.jit()
def scale(x: pypto.Tensor([ANY, 32], F32), out: pypto.Tensor([ANY, 32], F32), by: float = 2.0):
    for row in pypto.loop(0, x.shape[0], 16):
        pypto.set_vec_tile_shapes(16, 32)
        out[row:, 0:] = pypto.view(x, [16, 32], [row, 0]) * by


@pypto.frontend.jit()
def running_sums(
    x: pypto.Tensor([ANY, 32], F32),
    counts: pypto.Tensor([ANY], pypto.DT_INT32),
    out: pypto.Tensor([ANY, 32], F32),
):
    for row in pypto.loop(counts.shape[0]):
        total = pypto.tensor([1, 32], F32, "total")
        for index in pypto.loop(counts[row]):
            pypto.set_vec_tile_shapes(1, 32)
            term = pypto.view(x, [1, 32], [x.shape[0] + index * -1 - 1, 0])
            if pypto.is_loop_begin(index):
                total[:] = term + 0.0
            else:
                total[:] = total + term
            if pypto.is_loop_end(index):
                out[row:, 0:] = total


def line_of(kernel, text):
    with open(__file__) as file:
        lines = file.read().splitlines()
    start = kernel._original_func.__code__.co_firstlineno
    return next(n for n, line in enumerate(lines, 1) if n > start and text in line)


@pytest.mark.parametrize("where", ["emu", "sim"])
def test_launch_runs_loops_branches_and_options(where):
    x, out = torch.randn(37, 32), torch.zeros(37, 32)
    zoo_core.launch(scale, x, out, by=3.0, platform=where)
    assert torch.equal(out, x * 3)
    out = torch.ones(4, 32)
    counts = torch.tensor([1, 5, 37], dtype=torch.int32)
    zoo_core.launch(running_sums, x, counts, out, platform=where)
    expected = [x[-1], x[-5:].sum(0), x.sum(0), torch.ones(32)]
    torch.testing.assert_close(out, torch.stack(expected))


def test_emu_traces_once_for_all_sizes(monkeypatch):
    traces, trace = [], emu.trace
    monkeypatch.setattr(emu, "trace", lambda call: traces.append(call) or trace(call))
    for rows in (5, 16, 100, 0):
        x, out = torch.randn(rows, 32), torch.zeros(rows, 32)
        zoo_core.launch(scale, x, out, 7.0, platform="emu")
        assert torch.equal(out, x * 7)
    assert len(traces) == 1


def test_unknown_opcode_names_file_and_line(monkeypatch):
    monkeypatch.delitem(emu.opcodes.table._BUILDERS, "MULS")
    where = f"test_platforms.py:{line_of(scale, '* by')}"
    with pytest.raises(ZooError, match=f"{where}: emu does not know the opcode MULS"):
        zoo_core.launch(scale, torch.ones(1, 32), torch.ones(1, 32), 11.0, platform="emu")


def test_write_outside_a_tensor_names_file_and_line():
    with pytest.raises(ZooError, match=rf"py:{line_of(scale, '* by')}: writes \[4, 32\] at \[16"):
        zoo_core.launch(scale, torch.ones(20, 32), torch.ones(18, 32), platform="emu")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.ones(2, 32),), "at least 2 tensor"),
        ((torch.ones(2, 31), torch.ones(2, 32)), r"x of kernel scale must have shape \[any, 32\]"),
        (
            (torch.ones(2, 32), torch.ones(2, 32).half()),
            "out of kernel scale must be torch.float32",
        ),
        ((torch.ones(32, 2).T, torch.ones(2, 32)), "must be contiguous"),
        (([1.0], torch.ones(2, 32)), "must be a torch tensor"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ZooError, match=message):
        zoo_core.launch(scale, *arguments, platform="emu")


def test_a_plain_function_is_not_a_kernel():
    with pytest.raises(ZooError, match="not a kernel"):
        zoo_core.launch(len, torch.ones(1), platform="emu")


def test_a_tracer_error_has_its_place_and_harms_no_later_kernel(capfd):
    @pypto.frontend.jit()
    def mixed(x: pypto.Tensor([8, 32], F32), out: pypto.Tensor([8, 32], F32)):
        pypto.set_vec_tile_shapes(8, 32)
        out[:] = x + pypto.cast(x, pypto.DT_BF16)

    x, out = torch.ones(8, 32), torch.ones(8, 32)
    with pytest.raises(ZooError, match=rf"(?is)(?=.*py:{line_of(mixed, 'DT_BF16')}).*type"):
        zoo_core.launch(mixed, x, out, platform="emu")
    zoo_core.launch(scale, x, out, 13.0, platform="emu")
    assert out.eq(13).all()
    assert capfd.readouterr() == ("", "")


@pytest.mark.skipif(SINCE_0_2_1, reason="it lays this kernel out so that it fits")
def test_a_failed_pass_gives_the_reason_from_the_log():
    @pypto.frontend.jit()
    def huge(x: pypto.Tensor([56, 512], F32), out: pypto.Tensor([56, 512], F32)):
        pypto.set_vec_tile_shapes(56, 512)
        out[:] = x - pypto.amax(x, -1, True)  # too large only as the compiler lays it out

    call = Call.bind(huge, torch.ones(56, 512), torch.ones(56, 512))
    with pytest.raises(ZooError, match=r"(?s)compiling kernel huge.*196608"):
        run_in_child(lambda _: record(call, "passes"), "compiling kernel huge")


def test_npu_without_a_card_says_what_is_missing(monkeypatch):
    monkeypatch.delenv("ASCEND_HOME_PATH", raising=False)
    monkeypatch.setitem(sys.modules, "torch_npu", None)
    assert select_platform("auto").name == "emu"
    with pytest.raises(ZooError, match=r"Missing: CANN .*torch-npu"):
        select_platform("npu")


def test_npu_checks_the_device_number(monkeypatch):
    cards = SimpleNamespace(is_available=lambda: True, device_count=lambda: 2)
    monkeypatch.setenv("ASCEND_HOME_PATH", "cann")
    monkeypatch.setitem(sys.modules, "torch_npu", SimpleNamespace(npu=cards))
    with pytest.raises(ZooError, match="no device 2: this machine has 2"):
        select_platform("auto", 2)
