"""`zoo_core.tune`: the quickest variant of any kernel that still gives the same result."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from zoo_ascend.graph.call import Call
from zoo_ascend.graph.recording import trace, trace_ahead
from zoo_ascend.platforms import Emu, Npu
from zoo_core.errors import ZooError, first_line
from zoo_core.host import progress
from zoo_core.plugin.kernel import Kernel, is_kernel
from zoo_runner.tuning.search import Candidate, Choice, described, launch_times, quickest, search
from zoo_runner.validation.judging.naive import difference, has_top_k

_MOST_COMBINATIONS = 64


@dataclass(frozen=True)
class Tuning:
    """What `zoo_core.tune` returns. Printing it shows the table, with the quickest first."""

    choice: Choice
    """The keywords that made the quickest kernel."""
    kernel: Kernel
    microseconds: float
    simulated: bool
    """False only if a card's clock took the times."""
    table: list[Candidate]
    """Each with its `choice`, and its `microseconds` or why it was `dropped`."""

    def __str__(self) -> str:
        ordered = sorted(self.table, key=lambda one: one.microseconds or torch.inf)
        heading = "Simulated times on a 910B:" if self.simulated else "Times on the card:"
        return "\n  ".join([heading, *map(str, ordered)])


def tune_kernel(
    make_kernel: Callable[..., Kernel],
    choices: Mapping[str, Iterable[Any]],
    bind: Callable[[Kernel], Call],
    card: Npu | None,
) -> Tuning:
    """`bind` gives a kernel the user's arguments."""
    if is_kernel(make_kernel) or not callable(make_kernel):
        raise ZooError("tune takes a function that returns a kernel for each choice of keywords")
    variants = _Variants(make_kernel, bind, card)
    table = search(_listed(choices), variants.measure, _MOST_COMBINATIONS)
    if not (best := quickest(table)):
        raise ZooError("\n  ".join(["no choice can be used:", *map(str, table)]))
    assert best.microseconds is not None
    simulated = card is None or card.name != "npu"
    return Tuning(best.choice, make_kernel(**best.choice), best.microseconds, simulated, table)


def _listed(choices: Mapping[str, Iterable[Any]]) -> dict[str, list[Any]]:
    if not isinstance(choices, Mapping):
        raise ZooError(f"choices must map each keyword to a list of values, not {choices!r}")
    listed = {}
    for name, values in choices.items():
        is_a_list = isinstance(values, Iterable) and not isinstance(values, str)
        listed[name] = list(values) if is_a_list else []
        if not listed[name]:
            raise ZooError(f"choices[{name!r}] must be a list of values to try, not {values!r}")
    return listed


class _Variants:
    """The first variant that runs on the emulator gives the result that all others must give."""

    def __init__(
        self, make_kernel: Callable[..., Kernel], bind: Callable[[Kernel], Call], card: Npu | None
    ) -> None:
        self._make_kernel, self._bind, self._card = make_kernel, bind, card
        self._inputs: list[Tensor] = []
        self._first: tuple[Choice, Sequence[Tensor], list[int]] | None = None

    def measure(self, choices: Sequence[Choice]) -> Iterator[float | ZooError]:
        made = [*map(self._call, choices)]
        trace_ahead(call for call in made if isinstance(call, Call))
        right = [*map(self._checked, choices, made)]
        calls = (call for call in right if isinstance(call, Call))
        times = launch_times([(call.signature.name, call) for call in calls], self._card)
        return (next(times) if isinstance(call, Call) else call for call in right)

    def _call(self, choice: Choice) -> Call | ZooError:
        try:
            call = self._bind(self._make_kernel(**choice))
        except Exception as error:  # the function may refuse a choice in any way
            return ZooError(f"{type(error).__name__}: {first_line(error)}")
        # One copy of them all keeps any aliases, and leaves the user's tensors as they are.
        self._inputs = self._inputs or deepcopy([*map(on_the_host, call.tensors)])
        return replace(call, tensors=self._inputs)

    def _checked(self, choice: Choice, call: Call | ZooError) -> Call | ZooError:
        if isinstance(call, ZooError):
            return call
        progress.status(f"Running {described(choice)} on the emulator")
        try:
            Emu().run_alone(replace(call, tensors=(results := deepcopy(call.tensors))), checks=True)
        except ZooError as error:
            return error
        graph = trace(call)
        self._first = first = self._first or (choice, results, graph.written_arguments())
        for at in {*first[2], *graph.written_arguments()}:
            if difference(results[at], first[1][at], has_top_k(graph)).rows:
                name = call.signature.tensors[at].name
                return ZooError(f"it changes {name} from what {described(first[0])} gives")
        return call


def on_the_host(tensor: Tensor) -> Tensor:
    """A meta tensor has no values to compare by, so it gets random ones."""
    if not tensor.is_meta:
        return tensor.detach().cpu()
    values = torch.randn(tensor.shape, generator=torch.Generator().manual_seed(tensor.numel()))
    return (values if tensor.is_floating_point() else values.abs()).to(tensor.dtype)
