"""Hold a stage's launches back, so that they can go to the device as one."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from zoo_ascend.graph.call import Call
from zoo_ascend.graph.recording import trace
from zoo_runner.execution.fusion import Launch

_MOST_OPS = 48  # bounds a compile, and the weights that waiting launches keep in memory
_LOOKS_AT_NO_VALUE = {
    *("__get__", "__len__", "dim", "element_size", "is_contiguous", "numel", "size", "stride"),
    *("storage_offset", "untyped_storage", "is_floating_point", "empty_like", "zeros_like"),
    *("chunk", "narrow", "split", "squeeze", "unflatten", "unsqueeze", "view", "view_as"),
}
_VIEWS_IF_CONTIGUOUS = {"contiguous", "flatten", "reshape"}


class Deferral(TorchFunctionMode):
    """While it is entered, a torch call that needs the waiting launches releases them."""

    def __init__(self, release: Callable[[list[Launch]], None]) -> None:
        super().__init__()
        self._release = release
        self._waiting: list[Launch] = []
        self._buffers: set[object] = set()

    def add(self, name: str, call: Call) -> None:
        if len(self._waiting) == _MOST_OPS or any(_repeats(call, c) for _, c in self._waiting):
            self.flush()
        self._waiting.append((name, call))
        self._buffers.update(tensor.untyped_storage() for tensor in call.tensors)

    def flush(self) -> None:
        waiting, self._waiting, self._buffers = self._waiting, [], set()
        if waiting:
            self._release(waiting)

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if self._waiting and not _is_a_view(name, args):
            touched = {
                t.untyped_storage() for t in tree_leaves((args, kwargs)) if torch.is_tensor(t)
            }
            if touched & self._buffers and (_mutates(name, kwargs) or touched & self._written()):
                self.flush()
        return function(*args, **kwargs)

    def _written(self) -> set[object]:
        return {
            call.tensors[index].untyped_storage()
            for _, call in self._waiting
            for index in trace(call).written_arguments()
        }


def _is_a_view(name: str, args: Any) -> bool:
    if name == "__getitem__":
        index = args[1] if isinstance(args[1], tuple) else (args[1],)
        return not any(isinstance(part, Tensor | list) for part in index)
    return name in _LOOKS_AT_NO_VALUE or (name in _VIEWS_IF_CONTIGUOUS and args[0].is_contiguous())


def _mutates(name: str, kwargs: Iterable[str]) -> bool:
    """Also `data_ptr`, through which a collective may write."""
    in_place = name.endswith("_") and not name.endswith("__")
    return in_place or name.startswith(("__i", "__set", "data_ptr")) or "out" in kwargs


def _repeats(call: Call, earlier: Call) -> bool:
    """Whether only the tables differ, as in a runner's loop. Each count of its iterations would
    otherwise be another kernel to compile.
    """
    pairs = zip(call.tensors, earlier.tensors, strict=True)
    return call.kernel is earlier.kernel and all(a is b or a.dtype == torch.int32 for a, b in pairs)
