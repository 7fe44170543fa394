"""Catch a model's real launches, and hold each to PyPTO's own interpreter and checks."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from zoo_ascend.graph.call import Call
from zoo_ascend.platforms import Emu, Sim
from zoo_ascend.sim import check_passes
from zoo_runner.engine.exercise import exercise
from zoo_runner.execution.launcher import Observer
from zoo_runner.execution.network import Network


def _copy_of(call: Call) -> Call:
    """With zeros for poison: PyPTO's own comparison counts NaN against NaN as a mismatch."""
    tensors = [t.nan_to_num() if t.is_floating_point() else t.clone() for t in call.tensors]
    return replace(call, tensors=tensors)


class _LastCalls(Observer):
    def __init__(self) -> None:
        self.calls: dict[tuple[str, str], Call] = {}

    def launching(self, name: str, call: Call) -> None:
        self.calls[name, call.specialisation] = _copy_of(call)


def captured_calls(
    network: Network, folder: Path, lengths: Sequence[int]
) -> list[tuple[str, Call]]:
    """The last launch of each specialisation of each kernel, in a ragged prefill and a decode."""
    with network.launch.observed_by(last := _LastCalls()):
        exercise(network, folder, lengths)
    return [(name, call) for (name, _), call in last.calls.items()]


def assert_sound(call: Call) -> None:
    """`emu` and `sim` give the same values, and no lowering pass changes them."""
    emulated, interpreted = _copy_of(call), _copy_of(call)
    Emu().run(emulated)
    Sim().run(interpreted)
    rounded = any(tensor.dtype == torch.bfloat16 for tensor in call.tensors)
    for ours, theirs in zip(emulated.tensors, interpreted.tensors, strict=True):
        # Sums in another order can flip a BF16 rounding: one unit in the last place.
        tolerance = 2**-7 if rounded and ours.is_floating_point() else 1e-5
        torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance)
    unchanged = map(torch.equal, call.tensors, emulated.tensors)
    assert not all(unchanged), "it changed none of its arguments"
    check_passes(_copy_of(call))
