"""From a wrong stage to the wrong op: hold each launch to its op's naive version."""

from dataclasses import dataclass, field, replace

from torch import Tensor

from zoo_ascend.graph.call import Call
from zoo_ascend.platforms import Platform
from zoo_core.errors import KernelError
from zoo_runner.validation.judging.naive import Difference, NaiveAnswer
from zoo_runner.validation.report import WrongOp


@dataclass(frozen=True)
class Finding:
    """A launch that went wrong, with its arguments before it and its outputs on both sides."""

    op: WrongOp
    call: Call
    expected: dict[str, Tensor]
    actual: dict[str, Tensor]
    difference: Difference | None = None

    @classmethod
    def of(
        cls,
        name: str,
        answer: NaiveAnswer,
        actual: dict[str, Tensor],
        wrong: tuple[str, Difference] | None = None,
    ) -> "Finding":
        """Without a `wrong` output, the launch faulted."""
        op = WrongOp(name, answer.call.signature.source)
        if wrong:
            op = replace(op, output=wrong[0], rows=wrong[1].rows, columns=wrong[1].columns)
        # Later launches may write to the arguments.
        tensors = [tensor.to("cpu", copy=True) for tensor in answer.call.tensors]
        call = replace(answer.call, tensors=tensors)
        return cls(op, call, answer.expected, actual, wrong[1] if wrong else None)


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
        answer = NaiveAnswer(call)
        try:
            actual = answer.run_again(lambda copy: self.platform.run(copy, checks=True))
        except KernelError:
            self.wrong = Finding.of(name, answer, {})
            return
        if wrong := next((pair for pair in answer.differences(actual) if pair[1].rows), None):
            finding = Finding.of(name, answer, actual, wrong)
            if answer.chooses and not actual[wrong[0]].is_floating_point():
                self.other_choice = self.other_choice or finding
            else:
                self.wrong = finding
