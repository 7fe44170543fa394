"""A checkpoint's tensors, read on demand."""

from pathlib import Path
from typing import Protocol
from weakref import WeakValueDictionary

import torch
from safetensors import safe_open

from zoo_core.checkpoint.layout import Layout
from zoo_core.checkpoint.shards import read_headers
from zoo_core.errors import ZooError

_FLOATS = ("BF16", "F16", "F32", "F64")
_NAMES_SHOWN = 3


class Checkpoint(Protocol):
    def __contains__(self, name: str) -> bool: ...

    def read(self, name: str, dtype: torch.dtype) -> torch.Tensor:
        """The tensor in `dtype`. It may be shared or mapped from the file: do not write to it."""


class SafetensorsCheckpoint:
    """Opening one accounts for its tensors both ways: none missing, and none unused."""

    def __init__(self, folder: Path, layout: Layout) -> None:
        self._headers = read_headers(folder)
        self._in_use: WeakValueDictionary[object, torch.Tensor] = WeakValueDictionary()
        missing = [n for n, stored in layout.items() if n not in self and not stored.optional]
        if missing:
            raise ZooError(f"{folder} lacks {_some(missing)}")
        if unused := [name for name in self._headers if name not in layout]:
            raise ZooError(f"{folder} has {_some(unused)}, which the model would not use")
        for name, header in self._headers.items():
            where = f"tensor {name} in {header.file}"
            if header.shape != layout[name].shape:
                raise ZooError(
                    f"{where} has shape {list(header.shape)}, "
                    f"but config.json makes it {list(layout[name].shape)}"
                )
            if header.dtype not in _FLOATS:
                raise ZooError(f"{where} is {header.dtype}, not one of {', '.join(_FLOATS)}")

    def __contains__(self, name: str) -> bool:
        return name in self._headers

    def read(self, name: str, dtype: torch.dtype) -> torch.Tensor:
        # Shared while in use, so that a tied head costs no second copy.
        tensor = self._in_use.get((name, dtype))
        if tensor is None:
            # Opened each time: a file's pages then leave memory with the tensors that use them.
            with safe_open(self._headers[name].file, "pt") as file:
                tensor = self._in_use[name, dtype] = file.get_tensor(name).to(dtype)
        return tensor


class ShapesOnly:
    """Stands in for a checkpoint where values do not matter: to compile and to profile."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout

    def __contains__(self, name: str) -> bool:
        return name in self._layout and not self._layout[name].optional

    def read(self, name: str, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(self._layout[name].shape, dtype=dtype, device="meta")


def _some(names: list[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return f"the tensor{'s' * (len(names) > 1)} {', '.join(names[:_NAMES_SHOWN])}{more}"
