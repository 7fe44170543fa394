"""Run any plugin's reference in another precision, or on other inputs to its stages.

The conditions are ambient because they must reach `streamed_model` and `pre_norm_reference`
through `reference_forward`, which plugins write and which does not take them.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Place:
    """Where a stream is: before which stage, and in which rows of all the sequences."""

    draft: bool
    layer: int | None
    """None before the head."""
    stage: str
    rows: slice


Feed = Callable[[Place, Tensor], Tensor]
"""From the stream [tokens, width] that a stage would get, to the one that it gets."""


@dataclass
class Conditions:
    dtype: torch.dtype = torch.float32
    """BF16 is torch's autocast: products are rounded, and the residual stays FP32, as ours does."""
    feed: Feed | None = None
    input_shards: Mapping[str, int] = field(default_factory=dict)
    """For a matrix whose input rows are rounded to INT8 in several runs, as ranks do: how many.
    Each is under its stored name, less any leading "model."."""
    honoured: bool = False
    """Set once a model has run under them. A reference written from scratch ignores them."""
    config: Any = None
    """Set to transformers' config of the first model that is built under them."""


_current: ContextVar[Conditions] = ContextVar("zoo_reference_conditions")


def current() -> Conditions:
    return _current.get(Conditions())


@contextmanager
def under(conditions: Conditions) -> Iterator[None]:
    token = _current.set(conditions)
    try:
        yield
    finally:
        _current.reset(token)
