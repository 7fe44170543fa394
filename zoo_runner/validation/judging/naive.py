"""Hold one launch to its kernel's naive version, on the same arguments."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from zoo_ascend.graph.call import Call
from zoo_ascend.graph.ir import Graph
from zoo_ascend.graph.recording import trace
from zoo_ascend.platform import poison
from zoo_runner.validation.judging.metrics import LOGIC_LIMIT

BF16_LIMIT = 4 * 2.0**-8  # a few roundings
_SUBNORMAL = 1e-30
_CHOOSING = ("TOPK", "SORTUB")
# A sound quantiser flips few codes, and as many up as down.
_BIASED_SHARE, _BIASED_COUNT, _BIASED_AGREEMENT = 0.05, 16, 0.8


@dataclass(frozen=True)
class Difference:
    """How far one output is from the naive version's, with both seen as matrices."""

    error: float
    """Of the worst row for floats; for integers, how many are wrong."""
    limit: float
    compared_rows: int
    rows: list[int] | None = None
    columns: list[int] | None = None
    """The first and the last that are wrong, if any is."""


def difference(
    actual: Tensor, expected: Tensor, any_order: bool = False, least_limit: float = LOGIC_LIMIT
) -> Difference:
    """What the naive version left unwritten is ignored."""
    ours, right = (t.reshape(len(t), -1) for t in (actual, expected))
    floats = right.is_floating_point()
    if any_order and not floats:
        ours, right = ours.sort().values, right.sort().values
    blank = right.isnan() if floats else (right == poison(right.dtype)) & (right.itemsize > 1)
    compared = int((~blank).any(1).sum())
    # Most rows of a cache are the same on both sides, and are not worth converting.
    differing = ((ours != right) & ~blank).any(1).nonzero().flatten()
    ours, right = (t[differing].double().masked_fill_(blank[differing], 0) for t in (ours, right))
    if floats:
        limit = max(least_limit, BF16_LIMIT if actual.itemsize < 4 else 0)
        errors, wrong = _float_errors(ours, right, limit)
        error = float(errors.max()) if len(errors) else 0.0
    else:
        is_code = actual.dtype == torch.int8 and not _is_biased(ours - right, right, actual.numel())
        wrong = (ours - right).abs() > is_code  # a code can round either way
        error, limit = float(wrong.sum()), 0.0
    if not wrong.any():
        return Difference(error, limit, compared)
    rows, columns = differing[wrong.any(1)].tolist(), wrong.any(0).nonzero().flatten().tolist()
    return Difference(error, limit, compared, [rows[0], rows[-1]], [columns[0], columns[-1]])


def _float_errors(ours: Tensor, right: Tensor, limit: float) -> tuple[Tensor, Tensor]:
    """A norm over a wide row would hide one wrong value, so the largest difference counts too."""
    distance = (
        (ours - right).abs_().nan_to_num_(torch.inf, torch.inf).masked_fill_(ours == right, 0)
    )
    right, floor = right.nan_to_num(posinf=0, neginf=0), _SUBNORMAL / limit
    norm, largest = right.norm(dim=1) + floor, right.abs().amax(1) + floor
    errors = torch.maximum(distance.norm(dim=1) / norm, distance.amax(1) / largest)
    allowed = limit * norm[:, None] / right.shape[1] ** 0.5
    return errors, (errors > limit)[:, None] & (distance > allowed)


def _is_biased(flips: Tensor, codes: Tensor, total: int) -> bool:
    """Whether many codes are off in one direction: up, down, or towards or away from zero."""
    count = int(flips.count_nonzero())
    drift = max(abs(float(flips.sum())), abs(float((flips * codes.sign()).sum())))
    return count >= max(_BIASED_COUNT, _BIASED_SHARE * total) and drift > _BIASED_AGREEMENT * count


def has_top_k(graph: Graph) -> bool:
    """If so, its integers may come in any order."""
    return any(op.opcode in _CHOOSING for body in graph.bodies() for op in body.ops)


class NaiveAnswer:
    """What a launch should write. Make it before the launch runs."""

    def __init__(self, call: Call) -> None:
        graph = trace(call)
        self._outputs = {graph.arguments[at]: at for at in graph.written_arguments()}
        self.chooses = has_top_k(graph)
        self.call = self._with_own_outputs(call)
        """The launch with its arguments as they were."""
        self.expected: dict[str, Tensor] = {}
        if call.kernel.naive:
            tensors = [tensor.cpu() for tensor in self._with_own_outputs(call).tensors]
            call.kernel.naive(*tensors, **call.options)
            self.expected = {name: tensors[at] for name, at in self._outputs.items()}

    def _with_own_outputs(self, call: Call) -> Call:
        written = self._outputs.values()
        tensors = [t.clone() if at in written else t for at, t in enumerate(call.tensors)]
        return replace(call, tensors=tensors)

    def outputs_of(self, call: Call) -> dict[str, Tensor]:
        return {name: call.tensors[at].cpu() for name, at in self._outputs.items()}

    def run_again(self, run: Callable[[Call], None]) -> dict[str, Tensor]:
        """The outputs of the same launch, made on copies."""
        run(copy := self._with_own_outputs(self.call))
        return self.outputs_of(copy)

    def differences(
        self, actual: dict[str, Tensor], least_limit: float = LOGIC_LIMIT
    ) -> Iterator[tuple[str, Difference]]:
        for name, right in self.expected.items():
            yield name, difference(actual[name], right, self.chooses, least_limit)
