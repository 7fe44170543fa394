"""What `@op` returns, and when it returns the same kernel again."""

import copy
import sys

import pypto
import pytest
import torch

import zoo_core
from zoo_core.ops import Op, op
from zoo_core.ops.norm import rms_norm
from zoo_core.plugin import Kernel

GAIN = 2.0


def scaled(tile):
    return tile * GAIN


@op
def scale(setting=None):
    def emit(x: pypto.Tensor([4, 8], pypto.DT_FP32), out: pypto.Tensor([4, 8], pypto.DT_FP32)):
        pypto.set_vec_tile_shapes(4, 8)
        out[:] = scaled(x)

    return Op(emit)


class Opaque:
    def __init__(self, value):
        self.value = value

    def __repr__(self):
        return "Opaque"


def with_middle(value):
    tensor = torch.zeros(5000)
    tensor[2500] = value
    return tensor


@pytest.mark.parametrize("make", [with_middle, lambda v: with_middle(v).numpy(), Opaque])
def test_arguments_that_print_alike_get_their_own_kernels(make):
    assert repr(make(1)) == repr(make(2))
    assert scale({"key": make(1)}) is scale({"key": make(1)})
    assert scale({"key": make(1)}) != scale({"key": make(2)})


def test_an_op_follows_the_helpers_and_constants_that_it_uses(monkeypatch):
    def result():
        zoo_core.launch(scale(), torch.ones(4, 8), out := torch.empty(4, 8), platform="emu")
        return out[0, 0].item()

    first, unrelated = scale(), rms_norm(64, 1e-6, torch.float32)
    assert result() == 2
    monkeypatch.setattr(sys.modules[__name__], "GAIN", 3.0)
    assert result() == 3
    monkeypatch.setattr(sys.modules[__name__], "scaled", lambda tile: tile + 4.0)
    assert result() == 5
    assert rms_norm(64, 1e-6, torch.float32) is unrelated
    monkeypatch.undo()
    assert scale() is first


def test_a_kernel_is_a_record_that_still_stands_for_its_jit_function():
    kernel = scale()
    assert (kernel.__name__, kernel.op.name, kernel.naive) == ("scale", "scale", None)
    assert Kernel.of(kernel.jit) == kernel == copy.copy(kernel)
    assert Kernel.of(kernel.jit).op is None
