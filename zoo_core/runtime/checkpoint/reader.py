"""A checkpoint's tensors, read on demand."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from weakref import WeakValueDictionary

import torch
from safetensors import safe_open
from torch import Tensor

from zoo_core.errors import ZooError
from zoo_core.host import progress
from zoo_core.plugin.layout import Layout, Stored
from zoo_core.runtime.checkpoint import quantized
from zoo_core.runtime.checkpoint.shards import read_headers
from zoo_core.runtime.checkpoint.synthetic import draw_ids

_FLOATS = ("BF16", "F16", "F32", "F64")
_INTEGERS = ("I32", "I64")
_NAMES_SHOWN = 3


class SafetensorsCheckpoint:
    """Opening one accounts for its tensors both ways: none missing, and none unused."""

    def __init__(
        self,
        folder: Path,
        layout: Layout,
        fp8_block: tuple[int, int] | None = None,
        streaming: bool = False,
    ) -> None:
        self.streaming = streaming
        self._headers = read_headers(folder)
        self._layout = layout
        self._fp8_block = fp8_block
        self._names = {  # the layout's name -> the file's
            name: alias
            for name, stored in layout.items()
            for alias in (*stored.aliases, name)
            if alias in self._headers
        }
        self._scales: dict[str, str] = {}
        self._in_use: WeakValueDictionary[object, Tensor] = WeakValueDictionary()
        missing = [n for n, stored in layout.items() if n not in self and not stored.optional]
        if missing:
            raise ZooError(f"{folder} lacks {_some(missing)}")
        for name, alias in self._names.items():
            self._check(alias, layout[name])
        used = {*self._names.values(), *self._scales.values()}
        unused = [name for name in self._headers if name not in used]
        for prefix in (name[:-1] for name in layout if name.endswith("*")):
            if count := sum(name.startswith(prefix) for name in unused):
                progress.notice(f"Skipping {prefix}* ({count} stored), which is not run")
                unused = [name for name in unused if not name.startswith(prefix)]
        if unused:
            raise ZooError(f"{folder} has {_some(unused)}, which the model would not use")

    def _check(self, name: str, stored: Stored) -> None:
        header, shape = self._headers[name], stored.shape
        if stored.storage == "fp4" and header.dtype in quantized.PACKED_FP4:
            self._check_shape(name, (shape[0], shape[1] // 2))
            self._find_scales(name, quantized.scale_grid(shape, quantized.FP4_BLOCK))
            return
        self._check_shape(name, shape)
        wanted = _FLOATS if stored.ids_below is None else _INTEGERS
        if header.dtype == quantized.FP8 and len(shape) == 2 and stored.ids_below is None:
            if self._fp8_block is None:
                raise ZooError(f"tensor {name} is FP8, but config.json has no quantization_config")
            self._find_scales(name, quantized.scale_grid(shape, self._fp8_block))
        elif header.dtype not in wanted:
            raise ZooError(
                f"tensor {name} in {header.file} is {header.dtype}, not one of {', '.join(wanted)}"
            )

    def _find_scales(self, name: str, grid: tuple[int, ...]) -> None:
        candidates = quantized.scale_names(name)
        scales = next((candidate for candidate in candidates if candidate in self._headers), None)
        if scales is None:
            raise ZooError(f"tensor {name} is quantised, but {' or '.join(candidates)} is missing")
        self._check_shape(scales, grid)
        if (dtype := self._headers[scales].dtype) not in (*_FLOATS, "F8_E8M0"):
            raise ZooError(f"tensor {scales} is {dtype}, which is not a type for scales")
        self._scales[name] = scales

    def _check_shape(self, name: str, shape: tuple[int, ...]) -> None:
        header = self._headers[name]
        if header.shape != shape:
            raise ZooError(
                f"tensor {name} in {header.file} has shape {list(header.shape)}, "
                f"but config.json makes it {list(shape)}"
            )

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def read(self, name: str, dtype: torch.dtype) -> Tensor:
        # Shared while in use, so that a tied head costs no second copy.
        tensor = self._in_use.get((name, dtype))
        if tensor is None:
            alias, bound = self._names[name], self._layout[name].ids_below
            tensor = self.stack([name], dtype) if alias in self._scales else self._stored(alias)
            if bound is not None and not 0 <= tensor.min() <= tensor.max() < bound:
                raise ZooError(f"tensor {alias} holds ids outside 0..{bound - 1}")
            tensor = self._in_use[name, dtype] = tensor.to(dtype)
        return tensor

    def stack(self, names: Sequence[str], dtype: torch.dtype) -> Tensor:
        stacked, heights = _empty_stack(self._layout, names, dtype, "cpu")
        for name, rows in zip(names, torch.split(stacked, heights), strict=True):
            alias = self._names[name]
            stored = self._stored(alias)
            if alias not in self._scales:
                rows.copy_(stored)
            elif stored.is_floating_point():
                assert self._fp8_block
                scales = self._stored(self._scales[alias])
                quantized.dequantize_fp8(stored, scales, self._fp8_block, rows)
            else:
                quantized.dequantize_fp4(stored, self._stored(self._scales[alias]), rows)
        return stacked

    def _stored(self, name: str) -> Tensor:
        # Opened each time: a file's pages then leave memory with the tensors that use them.
        with safe_open(self._headers[name].file, "pt") as file:
            tensor: Tensor = file.get_tensor(name)
        return tensor


class ShapesOnly:
    """Stands in for a checkpoint where values do not matter: to compile and to profile."""

    def __init__(self, layout: Layout, streaming: bool = False) -> None:
        self.streaming = streaming
        self._layout = layout
        self._read: dict[object, Tensor] = {}  # so that a tied head is the embedding itself

    def __contains__(self, name: str) -> bool:
        return name in self._layout and not self._layout[name].optional

    def read(self, name: str, dtype: torch.dtype) -> Tensor:
        stored = self._layout[name]
        if stored.ids_below is not None:  # these steer loops, so they need values
            return _some_ids(replace(stored, aliases=(), optional=False)).to(dtype)
        empty = torch.empty(stored.shape, dtype=dtype, device="meta")
        return self._read.setdefault((name, dtype), empty)

    def stack(self, names: Sequence[str], dtype: torch.dtype) -> Tensor:
        return _empty_stack(self._layout, names, dtype, "meta")[0]


@lru_cache(maxsize=1)
def _some_ids(stored: Stored) -> Tensor:
    return draw_ids(stored, seed=0)


def _empty_stack(
    layout: Layout, names: Sequence[str], dtype: torch.dtype, device: str
) -> tuple[Tensor, list[int]]:
    heights = [layout[name].shape[0] for name in names]
    return torch.empty(sum(heights), layout[names[0]].shape[1], dtype=dtype, device=device), heights


def _some(names: list[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return f"the tensor{'s' * (len(names) > 1)} {', '.join(names[:_NAMES_SHOWN])}{more}"
