"""What a launch or a torch call does, as far as a record is concerned."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from zoo_ascend.graph.call import Call
from zoo_runner.execution.fusion import parts_of

_WAITS = {
    *("tolist", "item", "numpy", "cpu", "equal", "nonzero", "masked_select", "unique"),
    *("__bool__", "__int__", "__float__", "__index__", "__array__", "__contains__"),
}
_UPLOADS = {"tensor", "as_tensor", "new_tensor", "asarray"}
_RESHAPES_IN_PLACE = {"t_", "transpose_", "squeeze_", "unsqueeze_", "resize_", "set_"}


def tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(part)


def variants_in(call: Call) -> set[Hashable]:
    """The ops that a launch runs, each as PyPTO would specialise it."""
    return {(part.kernel, part.specialisation) for _, part in parts_of("", call)}


def obstacle(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str | None:
    """Why a graph cannot hold this call, if it cannot."""
    if name in _WAITS:
        return f"reads a tensor on the host ({name})"
    if name in _RESHAPES_IN_PLACE:
        return f"changes a tensor's shape in place ({name})"
    if name in ("__getitem__", "__setitem__"):
        index = args[1] if isinstance(args[1], tuple) else (args[1],)
        uploads = any(isinstance(part, list | range) for part in index)
    elif name == "to":
        uploads = "device" in kwargs or any(isinstance(a, torch.device | str) for a in args)
    else:
        uploads = name in _UPLOADS
    return f"uploads values without Step.table ({name})" if uploads else None
