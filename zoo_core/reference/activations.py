"""What `reference_forward` returns. Tensors have a row a token, one sequence after another."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor


@dataclass(frozen=True, kw_only=True)
class Selection:
    """A discrete choice, such as experts. Ours may differ from it only at a near-tie."""

    chosen: Tensor
    """[rows, count]; -1 at the end of a row that had fewer candidates."""
    scores: Tensor
    """[rows, candidates]: what was ranked; -inf where a candidate could not be chosen."""
    roundings: int
    """A near-tie is within this many roundings of the row's largest score."""


@dataclass(frozen=True, kw_only=True)
class StageReference:
    """What the reference computed in one stage of one layer, with a row for each token."""

    output: Tensor
    """The residual stream after the stage, and so the next stage's input."""
    added: Tensor | None = None
    """What the stage adds, if that is not just its output less its input."""
    selections: Mapping[str, Selection] = field(default_factory=dict)
    input: Tensor | None = None
    """What the stage was fed, if that is not the output of the stage before."""
    received: Mapping[str, Tensor] = field(default_factory=dict)
    """What earlier layers handed to it, by name. Columns that it lacks at the end are zeros."""


class OnDemand(Sequence[Mapping[str, StageReference]]):
    """Layers that are read when asked for, so that memory does not grow with depth."""

    def __init__(self, count: int, read: Callable[[int], Mapping[str, StageReference]]) -> None:
        self._numbers, self._read = range(count), read

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: Any) -> Any:
        return self._read(self._numbers[operator.index(index)])


@dataclass(frozen=True, kw_only=True)
class Reference:
    """All that the reference computed: the embedding, each layer's stages by name, the logits."""

    embedding: Tensor
    layers: Sequence[Mapping[str, StageReference]]
    logits: Tensor
    draft: "Reference | None" = None
    """The MTP layer as a model of one layer, whose `embedding` is the layer's input."""
    head_input: Tensor | None = None
    """What the head was fed, if that is not the last layer's output."""

    @property
    def final_stream(self) -> Tensor:
        return [*self.layers[-1].values()][-1].output

    def input_of(self, layer: int | None, stage: str) -> Tensor:
        """The stream that a stage was fed. With no layer, the stage is the head."""
        if layer is None:
            return self.final_stream if self.head_input is None else self.head_input
        stages = self.layers[layer]
        if (fed := stages[stage].input) is not None:
            return fed
        if index := [*stages].index(stage):
            return [*stages.values()][index - 1].output
        return [*self.layers[layer - 1].values()][-1].output if layer else self.embedding
