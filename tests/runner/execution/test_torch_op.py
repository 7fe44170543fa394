"""`zoo_core.torch_op` lets other engines call a kernel."""

from dataclasses import dataclass

import pytest
import torch
from support.stand_in import on_the_stand_in
from transformers import AutoModelForCausalLM, AutoTokenizer

import zoo_core
from zoo_ascend.npu import stand_in
from zoo_core import ZooError
from zoo_core.ops.linear import linear, swiglu
from zoo_core.ops.norm import rms_norm

# isort: split
import pypto

F32, ANY = pypto.DT_FP32, pypto.DYNAMIC


@pypto.frontend.jit()
def scale(x: pypto.Tensor([ANY, 32], F32), out: pypto.Tensor([ANY, 32], F32), by: float = 2.0):
    for row in pypto.loop(0, x.shape[0], 16):
        pypto.set_vec_tile_shapes(16, 32)
        out[row:, 0:] = pypto.view(x, [16, 32], [row, 0]) * by


@dataclass
class Shift:
    by: float


@pypto.frontend.jit()
def shift(x: pypto.Tensor(), out: pypto.Tensor(), how: Shift):
    pypto.set_vec_tile_shapes(8, 32)
    out[:] = x + how.by


def written(op):
    return [argument.name for argument in op._schema.arguments if argument.alias_info]


def test_the_op_takes_the_kernels_arguments_and_passes_opcheck():
    op = zoo_core.torch_op(scale)
    x, out = torch.nn.Parameter(torch.randn(32, 5)).T, torch.zeros(5, 32)
    op(x, out, by=3.0)
    assert torch.equal(out, x * 3)
    assert written(op) == ["out"]
    assert zoo_core.torch_op(scale) is op
    assert set(torch.library.opcheck(op, (torch.randn(5, 32), out)).values()) == {"SUCCESS"}


def test_it_compiles_into_one_graph_for_all_sizes():
    norm, weight = zoo_core.torch_op(rms_norm(32, 1e-6, torch.float32)), torch.rand(1, 32)

    @torch.compile(backend="aot_eager", fullgraph=True, dynamic=True)
    def layer(x):
        out = torch.empty_like(x)
        norm(x + 1, weight, out)
        return out * 2

    for rows in (5, 40):
        x = torch.randn(rows, 32)
        with torch.compiler.set_stance("default" if rows == 5 else "fail_on_recompile"):
            torch.testing.assert_close(layer(x), torch.rms_norm(x + 1, [32], weight[0], 1e-6) * 2)


def test_a_kernel_with_bare_annotations_may_write_any_tensor_unless_told():
    x, out = torch.randn(8, 32), torch.zeros(8, 32)
    assert written(zoo_core.torch_op(shift, how=Shift(1.0))) == ["x", "out"]
    op = zoo_core.torch_op(shift, writes=["out"], how=Shift(2.0))
    op(x, out)
    assert written(op) == ["out"]
    assert torch.equal(out, x + 2)
    with pytest.raises(ZooError, match="writes out, which torch takes to be only read"):
        zoo_core.torch_op(shift, writes=["x"], how=Shift(2.0))(x, out)


def test_bad_input_is_named():
    with pytest.raises(ZooError, match="not a kernel"):
        zoo_core.torch_op(len)
    with pytest.raises(ZooError, match="no such parameter: factor, y"):
        zoo_core.torch_op(scale, writes=["y"], factor=1)
    with pytest.raises(ZooError, match=r"torch_op\(kernel, how=\.\.\.\)"):
        zoo_core.torch_op(shift)
    with pytest.raises(ZooError, match="out of kernel scale must be contiguous"):
        zoo_core.torch_op(scale)(torch.ones(2, 32), torch.ones(32, 2).T)


def test_tensors_on_npu_go_to_platform_npu():
    def job():
        out = torch.empty(3, 32, device="npu:1")
        zoo_core.torch_op(scale)(torch.ones(3, 32, device="npu:1"), out)
        return stand_in().compiles, out.sum().item()

    assert on_the_stand_in(job) == (1, 192)


class KernelMLP(torch.nn.Module):
    def __init__(self, mlp):
        super().__init__()
        self.mlp, (self.inner, self.width) = mlp, mlp.up_proj.weight.shape
        self.swiglu = zoo_core.torch_op(swiglu(self.width, self.inner, torch.float32))
        self.down = zoo_core.torch_op(linear(self.inner, self.width, torch.float32))

    def forward(self, x):
        rows = x.flatten(0, 1)
        gated, out = rows.new_empty(len(rows), self.inner), torch.empty_like(rows)
        self.swiglu(rows, self.mlp.gate_proj.weight, self.mlp.up_proj.weight, gated)
        self.down(gated, self.mlp.down_proj.weight, out)
        return out.view_as(x)


@pytest.mark.hub
@pytest.mark.slow
def test_kernels_replace_smollm2s_mlp_inside_transformers():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompt = AutoTokenizer.from_pretrained(name)("The sky is blue because", return_tensors="pt")
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(**prompt, **options)
    for layer in model.model.layers:
        layer.mlp = KernelMLP(layer.mlp)
    ours = model.generate(**prompt, **options)
    assert torch.equal(ours.sequences, expected.sequences)
    torch.testing.assert_close(ours.logits, expected.logits, atol=1e-3, rtol=0)
