"""A checkpoint's tensors, read on demand."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from zoo_core.errors import ZooError
from zoo_core.plugin.layout import Codes, Layout, Stored
from zoo_runner.checkpoint import int8, quantized
from zoo_runner.checkpoint.accounting import Place, account
from zoo_runner.checkpoint.shards import FLOATS, UNDESCRIBED, Shards
from zoo_runner.checkpoint.synthetic import draw_ids

_INTEGERS = ("I32", "I64")


class SafetensorsCheckpoint:
    """Opening one accounts for its tensors both ways: none missing, and none unused in silence.

    Unless it is `streaming`, what it returns is a copy, which outlasts any change to the files.
    """

    def __init__(
        self,
        folder: Path,
        layout: Layout,
        fp8_block: tuple[int, int] | None = None,
        streaming: bool = False,
    ) -> None:
        self.streaming = streaming
        self._files = Shards(folder)
        self._headers = self._files.headers
        self._layout = layout
        self._fp8_block = fp8_block
        self._in_use: WeakValueDictionary[object, Tensor] = WeakValueDictionary()
        accounts = account(folder, self._headers, layout)
        self._places, self._beside = accounts.places, accounts.beside
        fused = (place for place in self._places.values() if place.expert is not None)
        self._experts = Counter(place.name for place in fused if not place.half)
        for name in self._places:
            if not layout[name].optional:  # the others are checked if they are read
                self._check(name)
        for name in accounts.zeros:
            if self._files.mapped(name).any():
                raise ZooError(f"{folder} has the tensor {name}, which the model would not use")
        for name, original in accounts.repeats.items():
            if not torch.equal(
                self._files.mapped(name).float(), self._files.mapped(original).float()
            ):
                raise ZooError(f"{folder} has both {name} and {original}, and they differ")
        accounts.announce(folder)

    def _check(self, name: str) -> None:
        stored, place, beside = self._layout[name], self._places[name], self._beside[name]
        header, shape = self._headers[place.name], stored.shape
        if stored.dtype:
            self._check_shape(place, shape)
            if (found := self._at(place).dtype) != stored.dtype:
                raise ZooError(f"tensor {place.name} is {found}, but should be {stored.dtype}")
        elif stored.scheme:
            self._projection(name).check()
        elif stored.storage == "fp4" and header.dtype in quantized.PACKED_FP4:
            self._check_shape(place, (shape[0], shape[1] // 2))
            self._check_scales(name, quantized.FP4_BLOCK)
        elif header.dtype == quantized.FP8 and len(shape) == 2 and stored.ids_below is None:
            self._check_shape(place, shape)
            if self._fp8_block is None:
                raise ZooError(
                    f"tensor {place.name} is FP8, but config.json has no quantization_config"
                )
            self._check_scales(name, self._fp8_block)
        else:
            self._check_shape(place, shape)
            if header.dtype == "I8" and stored.ids_below is None:
                lacks = UNDESCRIBED if beside else "Its weight_scale is missing"
                raise ZooError(f"tensor {place.name} is I8, but has no INT8 type. {lacks}")
            header.require_dtype(place.name, FLOATS if stored.ids_below is None else _INTEGERS)
            if beside:
                raise ZooError(
                    f"tensor {place.name} is {header.dtype}, but has the scales "
                    f"{beside['scale']}, which the model would not use"
                )

    def _check_scales(self, name: str, block: tuple[int, int]) -> None:
        place, shape = self._places[name], self._layout[name].shape
        if not (scales := self._beside[name].get("scale")):
            wanted = " or ".join(quantized.scale_names(place.name, place.expert is not None))
            raise ZooError(f"tensor {place.name} is quantised, but {wanted} is missing")
        if place.half is not None and shape[0] % block[0]:
            raise ZooError(f"in tensor {place.name}, a block of scales spans both gate and up")
        self._check_shape(place, quantized.scale_grid(shape, block), scales)
        if (dtype := self._headers[scales].dtype) not in (*FLOATS, "F8_E8M0"):
            raise ZooError(f"tensor {scales} is {dtype}, which is not a type for scales")

    def _check_shape(self, place: Place, shape: tuple[int, ...], name: str = "") -> None:
        """Of the tensor at a place, or of the tensor `name` that is laid out like it."""
        if place.expert is not None:
            shape = self._experts[place.name], shape[0] * (1 if place.half is None else 2), shape[1]
        self._headers[name or place.name].require_shape(name or place.name, shape)

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def read(self, name: str, dtype: torch.dtype) -> Tensor:
        # Shared while in use, so that a tied head costs no second copy.
        place, stored = self._places[name], self._layout[name]
        tensor = self._in_use.get((place, dtype))
        if tensor is None:
            if stored.optional:
                self._check(name)
            mapped = not self._beside[name]
            tensor = self._at(place) if mapped else self.stack([name], dtype)
            bound = stored.ids_below
            if bound is not None and not 0 <= tensor.min() <= tensor.max() < bound:
                raise ZooError(f"tensor {place.name} holds ids outside 0..{bound - 1}")
            tensor = self._in_use[place, dtype] = tensor.to(
                dtype, copy=mapped and not self.streaming
            )
        return tensor

    def entry(self, name: str, index: int) -> Tensor:
        if self._layout[name].optional:
            self._check(name)
        return self._files.mapped(self._places[name].name, index)

    def stack(self, names: Sequence[str], dtype: torch.dtype) -> Tensor:
        stacked, heights = _empty_stack(self._layout, names, dtype, "cpu")
        for name, rows in zip(names, torch.split(stacked, heights), strict=True):
            place = self._places[name]
            if self._layout[name].scheme:  # for a matrix that no INT8 kernel takes
                own = self.codes([name])
                rows.copy_(own.codes * (own.scales / own.input_scales)[:, None])
                continue
            stored = self._at(place)
            if not self._beside[name]:
                rows.copy_(stored)
                continue
            scales = self._at(replace(place, name=self._beside[name]["scale"])).float()
            quantized.require_finite(self._beside[name]["scale"], scales)
            if stored.is_floating_point():
                assert self._fp8_block
                quantized.dequantize_fp8(stored, scales, self._fp8_block, rows)
            else:
                quantized.dequantize_fp4(stored, scales, rows)
        return stacked

    def codes(self, names: Sequence[str]) -> Codes:
        return int8.stacked([self._projection(name).read() for name in names])

    def _projection(self, name: str) -> int8.Projection:
        own = {**self._beside[name], "weight": self._places[name].name}
        if bias := self._places.get(name.removesuffix("weight") + "bias"):
            own["bias"] = bias.name
        return int8.Projection(self._layout[name], own, self._files)

    def _at(self, place: Place) -> Tensor:
        tensor = self._files.mapped(place.name, place.expert)
        return tensor if place.half is None else tensor.chunk(2)[place.half]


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

    def entry(self, name: str, index: int) -> Tensor:
        stored = self._layout[name]
        return torch.empty(stored.shape[1:], dtype=stored.dtype, device="meta")

    def stack(self, names: Sequence[str], dtype: torch.dtype) -> Tensor:
        return _empty_stack(self._layout, names, dtype, "meta")[0]

    def codes(self, names: Sequence[str]) -> Codes:
        codes = self.stack(names, torch.int8)
        sizes = len(codes), len(codes), len(names), len(names)
        return Codes(codes, *(torch.empty(size, device="meta") for size in sizes))


@lru_cache(maxsize=1)
def _some_ids(stored: Stored) -> Tensor:
    return draw_ids(stored, seed=0)


def _empty_stack(
    layout: Layout, names: Sequence[str], dtype: torch.dtype, device: str
) -> tuple[Tensor, list[int]]:
    heights = [layout[name].shape[0] for name in names]
    return torch.empty(sum(heights), layout[names[0]].shape[1], dtype=dtype, device=device), heights
