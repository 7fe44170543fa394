"""From a wrong stage to the wrong op: hold each launch to its op's naive version."""

from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from zoo_ascend.graph.call import Call
from zoo_ascend.graph.recording import trace
from zoo_ascend.platforms import Platform
from zoo_core.errors import KernelError
from zoo_runner.validation.judging import metrics
from zoo_runner.validation.report import WrongOp

_NARROW_LIMIT = 4 * 2.0**-8  # a few roundings to BF16
_SUBNORMAL = 1e-30
_CHOOSING = ("TOPK", "SORTUB")


@dataclass(frozen=True)
class Finding:
    """A launch that went wrong, with its arguments before it and its outputs on both sides."""

    op: WrongOp
    call: Call
    expected: dict[str, Tensor]
    actual: dict[str, Tensor]


@dataclass
class Inspector:
    """Runs each launch twice more, on copies, so each op is judged on its real inputs."""

    platform: Platform
    wrong: Finding | None = None
    other_choice: Finding | None = None
    """The step's first top-k that differs. A tie explains it, unless a choice failed too."""
    without_naive: set[str] = field(default_factory=set)

    def launching(self, name: str, call: Call) -> None:
        if not call.kernel.naive:
            self.without_naive.add(name)
        if self.wrong:
            return
        graph = trace(call)
        outputs = {graph.arguments[index]: index for index in graph.written_arguments()}

        def copies() -> list[Tensor]:
            return [t.clone() if i in outputs.values() else t for i, t in enumerate(call.tensors)]

        ours, naive, found = copies(), [t.cpu() for t in copies()], WrongOp(name, graph.source)
        try:
            self.platform.run(replace(call, tensors=ours), checks=True)
        except KernelError:
            self.wrong = Finding(found, _frozen(call), {}, {})
            return
        if not call.kernel.naive:
            return
        call.kernel.naive(*naive, **call.options)
        expected, actual = (
            {n: side[i].cpu() for n, i in outputs.items()} for side in (naive, ours)
        )
        chooses = any(op.opcode in _CHOOSING for body in graph.bodies() for op in body.ops)
        for output in outputs:
            if wrong := wrong_part(found, output, actual[output], expected[output], chooses):
                finding = Finding(wrong, _frozen(call), expected, actual)
                if chooses and not actual[output].is_floating_point():
                    self.other_choice = self.other_choice or finding
                else:
                    self.wrong = finding
                return


def _frozen(call: Call) -> Call:
    return replace(call, tensors=[t.to("cpu", copy=True) for t in call.tensors])


def wrong_part(
    op: WrongOp, output: str, actual: Tensor, expected: Tensor, any_order: bool = False
) -> WrongOp | None:
    """Where the output is wrong, as a matrix. What the naive version left unwritten is ignored."""
    ours, right = (t.reshape(len(t), -1).double() for t in (actual, expected))
    if any_order and not actual.is_floating_point():
        ours, right = ours.sort().values, right.sort().values
    distance = (ours - right).abs().nan_to_num(torch.inf).masked_fill(right.isnan(), 0)
    if actual.is_floating_point():
        limit = _NARROW_LIMIT if actual.element_size() < 4 else metrics.LOGIC_LIMIT
        allowed = limit * right.nan_to_num().norm(dim=1, keepdim=True) + _SUBNORMAL
        wrong_rows = distance.norm(dim=1, keepdim=True) > allowed
        wrong = wrong_rows & (distance > allowed / right.shape[1] ** 0.5)
    else:
        wrong = distance > (1 if actual.dtype == torch.int8 else 0)  # a code can round either way
    if not wrong.any():
        return None
    rows, columns = (wrong.any(axis).nonzero().flatten().tolist() for axis in (1, 0))
    return replace(op, output=output, rows=[rows[0], rows[-1]], columns=[columns[0], columns[-1]])
