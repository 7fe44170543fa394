import pytest
import torch
from support.kernels import launcher
from torch.nn import functional

from zoo_core.ascend.platforms import select_platform
from zoo_core.ops import GatedMlp, RoutedExperts, grouping, selection
from zoo_core.plugin import Spec
from zoo_core.runtime.launcher import BoundKernels


@pytest.mark.parametrize("count", [1, 13, 600])
def test_top_keys_merges_every_stretch_and_ignores_hidden_keys(platform, count):
    launch = launcher({"top": selection.top_keys(count)}, platform)
    lengths, width = [1, 5, 512, 513, 1500, 2048] * 3, 2048
    scores = -9.0 - torch.rand(len(lengths), width).argsort()  # distinct: a tie has no one order
    for row, length in enumerate(lengths):
        scores[row, length:] = torch.nan
    ids, counts = torch.arange(float(width))[None], torch.tensor(lengths).float()[:, None]
    chosen = launch("top", scores, ids, counts)
    for row, length in enumerate(lengths):
        expected = scores[row, :length].topk(min(count, length)).indices
        assert chosen[row, : len(expected)].tolist() == expected.tolist()


@pytest.mark.parametrize(("pairs", "experts"), [(1, 6), (33, 16), (700, 256)])
def test_sort_by_expert_is_a_stable_sort(platform, pairs, experts):
    launch = launcher({"sort": grouping.sort_by_expert(experts)}, platform)
    picks = torch.randint(experts, (pairs, 1), dtype=torch.int32)
    rows, (starts, counts) = launch("sort", picks, *grouping.sorting_tables(experts).values())
    assert rows.flatten().tolist() == picks.flatten().argsort(stable=True).argsort().tolist()
    assert counts.tolist() == picks.flatten().bincount(minlength=experts).tolist()
    assert starts.tolist() == (counts.cumsum(0) - counts).tolist()


@pytest.mark.parametrize("tokens", [1, 90])
def test_routed_experts_read_only_the_chosen(platform, monkeypatch, tokens):
    monkeypatch.setattr("zoo_core.ops.experts._LARGEST_STACK_BYTES", 4 * 200 * 72 * 4)
    experts = RoutedExperts(
        GatedMlp(72, 200, Spec({}, torch.float32), limit=0.7), count=6, chosen=2
    )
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
    stacks = {"expert_gate": gate, "expert_up": up, "expert_down": down}
    weights = {
        f"{name}_{first}": launch.place(stack[first : first + 3].flatten(0, 1))
        for name, stack in stacks.items()
        for first in (0, 3)
    }
    weights |= {name: launch.place(t) for name, t in grouping.sorting_tables(6).items()}
    result = experts(launch, *map(launch.place, (x, base, picks, shares)), weights)
    gated, plain = (torch.einsum("tkih,th->tki", stack[picks], x) for stack in (gate, up))
    inner = functional.silu(gated.clamp(max=0.7)) * plain.clamp(-0.7, 0.7)
    expected = base + torch.einsum("tkhi,tki,tk->th", down[picks], inner, shares)
    torch.testing.assert_close(result.cpu(), expected, atol=1e-4, rtol=0)
