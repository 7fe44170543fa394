import pypto
import pytest
import torch
from pypto import DT_FP32, DYNAMIC
from torch.nn import functional

import zoo_core
from zoo_ascend.graph.call import Call
from zoo_ascend.lowering import compile_fully
from zoo_core.ops import Op, int8, norm, op, vocabulary
from zoo_core.ops.linear import grouped_linear, linear, swiglu
from zoo_runner.testing.calls import assert_sound

FP32, BF16 = torch.float32, torch.bfloat16


@pytest.mark.parametrize(
    ("rows", "inputs", "outputs", "dtype"),
    [(1, 16, 16, FP32), (17, 100, 72, BF16), (130, 576, 2000, FP32), (3, 5000, 330, BF16)],
)
def test_projections_accumulate_in_fp32(check, rows, inputs, outputs, dtype):
    x, residual = torch.randn(rows, inputs).to(dtype), torch.randn(rows, outputs)
    gate, up = (torch.randn(2, outputs, inputs) / inputs**0.5).to(dtype)
    exact = (x.double() @ up.double().T).float()
    added = check(linear(inputs, outputs, dtype, residual=True), x, up, residual)
    torch.testing.assert_close(added, residual + exact)
    check(swiglu(inputs, outputs, dtype, 0.7), x, gate, up)


@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_new", "relu"])
def test_a_bias_and_an_activation(check, activation):
    kernel = linear(100, 4100, FP32, bias=True, activation=activation)  # a ragged last block
    x, weight, bias = torch.randn(19, 100), torch.randn(4100, 100), torch.randn(1, 4100)
    bias[0, :2] = torch.tensor([-200.0, 200.0])  # where exp overflows
    check(kernel, x / 5, weight, bias)


def test_gelu_is_the_exact_one(check):
    x = torch.linspace(-6, 6, 33 * 16).view(33, 16)
    result = check(linear(16, 16, FP32, activation="gelu"), x, torch.eye(16))
    torch.testing.assert_close(result, functional.gelu(x), atol=1e-6, rtol=0)


def test_soft_capping_and_groups(check):
    check(linear(24, 50, FP32, softcap=3.0), torch.randn(5, 24), torch.randn(50, 24))
    check(grouped_linear(3, 40, 300, FP32), torch.randn(19, 120), torch.randn(900, 40))


def test_w8a8_shares_the_loops(check):
    x, bias, residual = torch.randn(19, 100), torch.randn(1, 72), torch.randn(19, 72)
    gate, up = map(int8.quantized_weights, torch.randn(2, 72, 100) / 10)
    scales = check(int8.row_scales(100, FP32), x)
    rows = check(int8.per_token_quant(100, FP32), x, scales), scales
    torch.testing.assert_close(check(int8.quantize_rows(100, FP32), x), rows, atol=0, rtol=0)
    kernel = linear(100, 72, FP32, int8=True, bias=True, residual=True)
    result = check(kernel, *rows, *up, bias, residual)
    exact = x @ (up[0] * up[1].T).T + bias + residual
    torch.testing.assert_close(result, exact, atol=0.05, rtol=0)
    check(swiglu(100, 72, FP32, int8=True, activation="gelu_new"), *rows, *gate, *up)


@pytest.mark.parametrize(("rows", "width"), [(1, 24), (17, 100), (130, 9000)])
def test_norms(check, rows, width):
    x, residual = torch.randn(2, rows, width) + 3
    weight, bias = torch.randn(2, 1, width)
    check(norm.rms_norm(width, 0.1, FP32), x, weight)
    check(norm.rms_norm(width, 0.1, FP32, residual=True), x, weight, residual)
    check(norm.layer_norm(width, 0.1, FP32), x, weight, bias)


def test_embedding(check):
    ids, positions = torch.randint(30, (2, 131), dtype=torch.int32)
    table, learned = torch.randn(50, 40).bfloat16(), torch.randn(30, 40).bfloat16()
    assert torch.equal(check(vocabulary.embedding(50, 40, BF16), ids, table), table[ids].float())
    kernel = vocabulary.embedding(50, 40, BF16, 3, scale=2.5, positions=30)
    check(kernel, ids, table, positions, learned)


def test_greedy_pick_takes_the_first_best_candidate(check):
    logits = -torch.rand(3, 9000) - 5
    logits[0, [8000, 4100]] = -1
    logits[1, 0] = -2
    logits[2, [8989, 8990]] = torch.tensor([-3.0, 7.0])
    picked = check(vocabulary.greedy_pick(9000), logits, torch.arange(8990.0)[None])
    assert picked.tolist() == [[4100], [0], [8989]]


@op
def whole_mlp(width, inner):
    normalize, gated = norm.rms_norm(width, 1e-6, FP32).op, swiglu(width, inner, FP32).op
    project = linear(inner, width, FP32, residual=True).op

    def emit(
        x: pypto.Tensor([DYNAMIC, width], DT_FP32),
        weight: pypto.Tensor([1, width], DT_FP32),
        gate: pypto.Tensor([inner, width], DT_FP32),
        up: pypto.Tensor([inner, width], DT_FP32),
        down: pypto.Tensor([width, inner], DT_FP32),
        out: pypto.Tensor([DYNAMIC, width], DT_FP32),
    ):
        project(gated(normalize(x, weight), gate, up, tile_rows=16), down, x, out, tile_rows=16)

    return Op(emit)


def test_ops_compose_inside_one_kernel(platform):
    x, weight, out = torch.randn(19, 96), torch.randn(1, 96), torch.full((19, 96), torch.nan)
    (gate, up), down = torch.randn(2, 160, 96) / 10, torch.randn(96, 160) / 10
    call = Call.bind(whole_mlp(96, 160), x, weight, gate, up, down, out)
    assert_sound(call)
    compile_fully(call)
    zoo_core.launch(call.kernel, *call.tensors, platform="emu", checks=True)
    normed = functional.rms_norm(x, [96], weight[0], 1e-6)
    expected = x + (functional.silu(normed @ gate.T) * (normed @ up.T)) @ down.T
    torch.testing.assert_close(out, expected)


def test_equal_sizes_give_one_kernel_that_knows_its_op():
    kernel = linear(16, 32, FP32)
    assert kernel is linear(16, outputs=32, dtype=FP32, bias=False)
    assert kernel is not linear(16, 32, BF16)
    assert (kernel.op.name, kernel.op.sizes["outputs"]) == ("linear", 32)


def test_a_difference_from_the_naive_version_is_named(check):
    @op
    def doubled():
        right = linear(16, 16, FP32).op
        return Op(right.emit, lambda a: a.out.copy_(2 * a.x @ a.weight.T))

    with pytest.raises(AssertionError, match="out of op doubled"):
        check(doubled(), torch.randn(3, 16), torch.randn(16, 16))
