from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

from zoo_ascend.platforms import select_platform
from zoo_core.layers import RoutedExperts
from zoo_core.ops import grouping, int8, selection
from zoo_core.ops.activations import sigmoid, softplus
from zoo_core.ops.expert_matmuls import expert_swiglu, grouped_matmul
from zoo_core.ops.routing import routing_weights
from zoo_core.plugin import Spec
from zoo_runner.execution.launcher import BoundKernels


@pytest.mark.parametrize("count", [1, 13, 600])
def test_top_keys_merges_every_stretch_and_ignores_hidden_keys(check, count):
    lengths, width = [1, 5, 512, 513, 1500, 2048] * 3, 2048
    scores = -9.0 - torch.rand(len(lengths), width).argsort()  # distinct: a tie has no one order
    for row, length in enumerate(lengths):
        scores[row, length:] = torch.nan
    ids, counts = torch.arange(float(width))[None], torch.tensor(lengths).float()[:, None]
    chosen = check(selection.top_keys(count), scores, ids, counts)
    for row, length in enumerate(lengths):
        expected = scores[row, :length].topk(min(count, length)).indices
        assert chosen[row, : len(expected)].tolist() == expected.tolist()


@pytest.mark.parametrize(("pairs", "experts"), [(1, 6), (33, 16), (700, 256)])
def test_sort_by_expert_is_a_stable_sort(check, pairs, experts):
    picks = torch.randint(experts, (pairs, 1), dtype=torch.int32)
    check(grouping.sort_by_expert(experts), picks, *grouping.sorting_tables(experts).values())


def test_index_scores_with_a_key_for_each_token(check):
    visible = torch.tensor([[0, 2048], [1, 4700]], dtype=torch.int32)
    table, cache = torch.randperm(74).view(2, 37).int(), torch.randn(74 * 128, 24)
    inputs = torch.randn(10, 24), torch.randn(10, 1), cache, table, visible
    check(selection.index_scores(5, 24, torch.float32, 1), *inputs, torch.zeros(2, 5120))


def test_index_scores(check):
    visible = torch.tensor([[0, 1], [1, 33], [1, 530]], dtype=torch.int32)
    table, cache = torch.randperm(34).view(2, 17).int(), torch.randn(34 * 32, 24)
    inputs = torch.randn(15, 24), torch.randn(15, 1), cache, table, visible
    check(selection.index_scores(5, 24, torch.float32, 4), *inputs, torch.zeros(3, 1024))


def test_routing_dispatch_and_combine(check):
    picks, rows = torch.rand(19, 7).topk(3).indices.int(), torch.randperm(57).view(19, 3).int()
    kernel = routing_weights(7, 3, sigmoid, normalize=True, gain=2.5, naive_score=torch.sigmoid)
    weights, x = check(kernel, torch.randn(19, 7), picks), torch.randn(19, 50)
    check(grouping.dispatch(50, 3, torch.float32), x, rows, torch.zeros(57, 50))
    check(grouping.combine(50, 3), x, torch.randn(57, 50), rows, weights)


def test_softplus_keeps_its_precision_far_below_zero(check):
    logits = torch.tensor([[-60.0, -20, -16, -12, -3, 0, 3, 100]])
    kernel = routing_weights(
        8, 8, softplus, normalize=False, gain=1.0, naive_score=functional.softplus
    )
    scores = check(kernel, logits, torch.arange(8, dtype=torch.int32)[None])
    torch.testing.assert_close(scores, functional.softplus(logits), atol=0, rtol=1e-6)


@pytest.mark.parametrize("quantized", [False, True])
def test_expert_matmuls(check, quantized):
    def operand(rows, width, *scales_shape):
        values = torch.randn(rows, width) / 4
        codes, scales = int8.quantized_weights(values)
        return (codes, scales.view(scales_shape)) if quantized else (values,)

    extents = torch.tensor([[0, 17, 17], [17, 0, 3]], dtype=torch.int32).split(1)
    stacks = *operand(900, 72, 1, -1), *operand(900, 72, 1, -1)
    kernel = expert_swiglu(72, 300, torch.float32, 0.7, quantized)
    check(kernel, *operand(20, 72, -1, 1), *stacks, *extents, tile_rows=16)
    kernel = grouped_matmul(72, 300, torch.float32, quantized)
    check(kernel, *operand(20, 300, -1, 1), *operand(216, 300, 1, -1), *extents, tile_rows=16)


@pytest.mark.parametrize("tokens", [1, 90])
def test_routed_experts_read_only_the_chosen(platform, monkeypatch, tokens):
    monkeypatch.setattr("zoo_core.layers.experts._LARGEST_STACK_BYTES", 4 * 200 * 72 * 4)
    experts = RoutedExperts(72, 200, 6, 2, Spec({}, torch.float32), limit=0.7)
    launch = BoundKernels(experts.kernels(), select_platform(platform))
    gate, up, down = (
        torch.randn(6, 200, 72) / 8,
        torch.randn(6, 200, 72) / 8,
        torch.randn(6, 72, 200),
    )
    for stack in (gate, up, down):
        stack[[0, 4]] = torch.nan
    picks = torch.tensor([1, 2, 3, 5])[torch.rand(tokens, 4).topk(2).indices].int()
    x, base, shares = torch.randn(tokens, 72), torch.randn(tokens, 72), torch.rand(tokens, 2)
    stacks = {"gate_proj": gate, "up_proj": up, "down_proj": down}
    stored = {f"{n}.{name}.weight": s[n] for name, s in stacks.items() for n in range(6)}
    checkpoint = SimpleNamespace(
        streaming=False, stack=lambda names, dtype: torch.cat([stored[name] for name in names])
    )
    weights = {name: launch.place(t) for name, t in experts.weights(checkpoint).items()}
    assert experts.banks == [range(3), range(3, 6)]
    result = experts.bind(launch, weights, {})(*map(launch.place, (x, base, picks, shares)))
    gated, plain = (torch.einsum("tkih,th->tki", stack[picks], x) for stack in (gate, up))
    inner = functional.silu(gated.clamp(max=0.7)) * plain.clamp(-0.7, 0.7)
    expected = base + torch.einsum("tkhi,tki,tk->th", down[picks], inner, shares)
    torch.testing.assert_close(result.cpu(), expected, atol=1e-4, rtol=0)
