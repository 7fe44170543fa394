"""What would break on the card is caught on the emulator, with its file and line."""

import re

import pytest
import torch
from support.op_cases import F16, F32, I8, I32, kernel_for, p

import zoo_core
from zoo_ascend.graph.adapter.process import SINCE_0_2_1
from zoo_ascend.graph.call import Call
from zoo_ascend.graph.findings import KernelWarning
from zoo_ascend.lowering import compile_fully
from zoo_ascend.platforms import Emu
from zoo_core import ZooError
from zoo_core.ops.linear import linear
from zoo_runner.execution.launcher import BoundKernels, Observer


def tiled(rows, columns, use):
    p.set_vec_tile_shapes(rows, columns)
    use(p.full([rows, columns], 1.0, F32))
    p.set_vec_tile_shapes(8, 32)


def rows(x, valid, first=0):
    return p.view(x, [8, 32], [first, 0], valid_shape=[valid, 32])


FAULTS = {
    "reads .* outside a tensor": lambda a, b: p.view(a, [8, 32], [3, 0], valid_shape=[8, 32]),
    "index 8 is outside": lambda a, b: p.gather(a, 0, p.full([8, 32], 8, I32)),
    "depends on padding": lambda a, b: p.view(
        rows(a, 5) * 2.0, [8, 32], [0, 0], valid_shape=[8, 32]
    ),
    "gives NaN, from padding": lambda a, b: p.where(p.gt(a + rows(b, 5), 0.0), a, b),
    "no TOPK of torch.bfloat16": lambda a, b: p.topk(p.cast(a, p.DT_BF16), 8)[0],
    "no CMP of torch.int32": lambda a, b: p.where(p.gt(p.cast(a, I32), p.cast(b, I32)), a, b),
    "no cast from torch.float32 to torch.int8": lambda a, b: p.cast(p.cast(a, I8), F16),
    "no cast from torch.bfloat16 to torch.float16": lambda a, b: p.cast(p.cast(a, p.DT_BF16), F16),
    "no cast from .*float8": lambda a, b: p.cast(a, p.DT_FP8E4M3),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_has_its_file_and_line(message):
    case = FAULTS[message]
    if SINCE_0_2_1 and message.startswith("no "):  # its tracer refuses these types itself
        message = "DTYPE_UNSUPPORTED"
    with pytest.raises(ZooError, match=message) as raised:
        zoo_core.launch(kernel_for(case), *torch.randn(3, 8, 32), platform="emu", checks=True)
    line = int(re.search(r"test_checks\.py:(\d+)", str(raised.value))[1])
    assert line - case.__code__.co_firstlineno in (0, 1)


DOUBTS = {
    "at most 255 rows": lambda a, b: tiled(256, 8, lambda x: p.amax(x, -1, True)) or a,
    "no sum of torch.float16": lambda a, b: (p.sum(p.cast(b, F16), -1, True), a)[1],
    "under 22 KB": lambda a, b: tiled(1, 8192, lambda x: p.topk(x, 8)) or a,
    "at most 64 KB": lambda a, b: tiled(40, 512, lambda x: p.sum(x, -1, True)) or a,
    "multiple of 32 bytes": lambda a, b: tiled(8, 1, lambda x: p.topk(x, 1)) or a,
}


@pytest.mark.parametrize("message", DOUBTS)
def test_a_rule_that_kernels_break_on_a_card_is_a_warning(message):
    if "float16" in message and SINCE_0_2_1:
        pytest.skip("its tracer refuses this type itself")
    case, (a, b, out) = DOUBTS[message], torch.randn(3, 8, 32)
    with pytest.warns(KernelWarning, match=message) as caught:
        zoo_core.launch(kernel_for(case), a, b, out, platform="emu", checks=True)
    assert (caught[0].filename, caught[0].lineno) == (__file__, case.__code__.co_firstlineno)
    assert torch.equal(out, a)


def test_reading_memory_never_written_names_the_argument():
    a, b, out = torch.randn(3, 8, 32)
    b[6] = torch.nan
    zoo_core.launch(kernel_for(lambda a, b: a + b[:1]), a, b, out, platform="emu", checks=True)
    with pytest.raises(ZooError, match=r"test_checks.py:\d+: .* argument b that was never written"):
        zoo_core.launch(kernel_for(lambda a, b: a + b), a, b, out, platform="emu", checks=True)


def test_compiling_enforces_the_rules_too_at_sizes_that_never_run_here():
    weight = torch.empty(2**16, 2**15, device="meta")
    kernel, x = linear(2**15, 2**16, torch.float32), torch.empty(1, 2**15, device="meta")
    with pytest.raises(ZooError, match=r"under 2\^31 elements"):
        compile_fully(Call.bind(kernel, x, weight, torch.empty(1, 2**16, device="meta"), 16))


def test_an_output_never_written_is_named():
    checking = Observer()
    checking.checks = True
    launch = BoundKernels({"short": kernel_for(lambda a, b: a[:7])}, Emu())
    with (
        launch.observed_by(checking),
        pytest.raises(ZooError, match=r"op_cases.py:\d+: out\[7, 0\] was never written"),
    ):
        launch("short", *torch.randn(2, 8, 32))
