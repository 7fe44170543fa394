"""The reference's own route to a checkpoint's values."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from zoo_core.errors import ZooError
from zoo_core.reference import conditions
from zoo_core.reference.int8 import Int8Projection
from zoo_core.reference.quantized import scaled_blocks, unpacked_fp4

_PIECE_ELEMENTS = 2**21
_LEAST_MAPPED_BYTES = 2**26
_MAPPED_BYTES_PER_NAME = 2**14
_EXPERT = re.compile(r"(.*)\.(\d+)\.(gate|up|down)_proj\.weight")


class StoredTensors:
    """A checkpoint's tensors under the names of transformers' modules."""

    def __init__(
        self, folder: Path, rename: Callable[[str], str | None] = lambda name: name, **changes: Any
    ) -> None:
        """`rename` maps a stored name, or hides it; `changes` override config.json."""
        self.config: dict[str, Any] = json.loads((folder / "config.json").read_bytes()) | changes
        self._files: dict[str, Path] = {}
        self._open: dict[Path, Any] = {}
        self._mapped, self._most_mapped = 0, _LEAST_MAPPED_BYTES
        described = sorted(folder.glob("quant_model_description*.json"))
        for shard in _shards(folder, self.config.get("transformers_weights"), bool(described)):
            with safe_open(folder / shard, "pt") as file:
                self._files |= dict.fromkeys(names := file.keys(), folder / shard)
            self._most_mapped = max(self._most_mapped, _MAPPED_BYTES_PER_NAME * len(names))
        self._names: dict[str | None, str] = {}
        for name in self._files:  # as `from_pretrained` does, let the base's prefix come or go
            other = name.removeprefix("model.") if name.startswith("model.") else f"model.{name}"
            self._names.setdefault(rename(other), name)
        self._names |= {rename(name): name for name in self._files}
        self._types = json.loads(described[0].read_bytes()) if described else None
        own = (self.config.get("text_config") or {}) | self.config
        method = (own.get("quantization_config") or {}).get("quant_method")
        scaled = any(name.endswith(".weight_scale") for name in self._files)
        self.is_int8 = bool(described) or scaled or method == "compressed-tensors"
        """Whether the checkpoint is already INT8, so that it decides each projection's type."""

    def __contains__(self, name: str) -> bool:
        return name in self._names or self._among_experts(name) is not None

    def _among_experts(self, name: str) -> tuple[str, int, str] | None:
        """Any stored tensor that holds every expert; which expert; and which projection."""
        if name not in self._names and (match := _EXPERT.fullmatch(name)):
            module, expert, part = match.groups()
            fused = f"{module}.down_proj" if part == "down" else f"{module}.gate_up_proj"
            return (self._names[fused], int(expert), part) if fused in self._names else None
        return None

    def _of_expert(self, stored_name: str, expert: int, part: str) -> Tensor:
        whole = self._read(stored_name, expert)
        middle = len(whole) // 2
        return {"gate": whole[:middle], "up": whole[middle:], "down": whole}[part]

    def int8(self, name: str) -> Int8Projection | None:
        """The projection whose weight is `name`, if that is stored as integers."""
        if not self.is_int8 or name not in self._names or not name.endswith(".weight"):
            return None
        module = self._names[name].removesuffix("weight")
        scales = ("weight_scale", "deq_scale", "scale")
        if not any(module + suffix in self._files for suffix in scales):
            return None
        kind = "W8A8" if f"{module}input_scale" in self._files else "W8A8_DYNAMIC"

        def tensor(suffix: str) -> Tensor | None:
            spellings = (suffix, "scale") if suffix == "weight_scale" else (suffix,)
            found = [module + spelt for spelt in spellings if module + spelt in self._files]
            return self._read(found[0]) if found else None

        kind = kind if self._types is None else self._types[f"{module}weight"]
        return Int8Projection(kind, tensor, self.input_shards(name))

    def input_shards(self, name: str) -> int:
        """How many ranks each round a run of this matrix's input to INT8."""
        stored = self._names.get(name, name).removeprefix("model.")
        return conditions.current().input_shards.get(stored, 1)

    def __getitem__(self, name: str) -> Tensor:
        """The values, in FP32 unless they are integers."""
        tensor = self.stored(name)
        if self._scales_of(name) is not None or self.int8(name):
            return torch.cat(list(self.pieces(name)))
        return tensor.float() if tensor.is_floating_point() else tensor

    def pieces(self, name: str) -> Iterator[Tensor]:
        """A matrix's values in FP32, some rows at a time: an LM head would take gigabytes."""
        if projection := self.int8(name):
            yield from projection.values()
            return
        matrix, scales = self.stored(name), self._scales_of(name)
        height = max(1, _PIECE_ELEMENTS // matrix.shape[1])
        for first in range(0, len(matrix), height):
            rows = matrix[first : first + height]
            if scales is None:
                yield rows.float()
            elif rows.is_floating_point():
                block = self.config["quantization_config"].get("weight_block_size", [128, 128])
                yield scaled_blocks(rows, scales, block, first)
            else:
                yield scaled_blocks(unpacked_fp4(rows), scales[first : first + height], [1, 32])

    def stored(self, name: str) -> Tensor:
        if name not in self:
            raise ZooError(f"the reference needs the tensor {name}, which the checkpoint lacks")
        if fused := self._among_experts(name):
            return self._of_expert(*fused)
        return self._read(self._names[name])

    def _read(self, stored_name: str, expert: int | None = None) -> Tensor:
        """Opening a file parses its whole header, and only closing it frees its pages."""
        if (file := self._files[stored_name]) not in self._open:
            self._open[file] = safe_open(file, "pt")
        tensor: Tensor = self._open[file].get_tensor(stored_name)
        tensor = tensor if expert is None else tensor[expert]
        self._mapped += tensor.nbytes
        if self._mapped > self._most_mapped:
            self._open, self._mapped = {}, 0
        return tensor

    def _scales_of(self, name: str) -> Tensor | None:
        if fused := self._among_experts(name):
            scales = f"{fused[0]}_scale_inv"
            return self._of_expert(scales, *fused[1:]) if scales in self._files else None
        module, _, leaf = self._names[name].rpartition(".")
        for scales in (f"{module}.weight_scale_inv", f"{module}.scale"):
            if leaf == "weight" and scales in self._files:
                return self._read(scales)
        return None


def _shards(folder: Path, named: str | None, described: bool) -> list[str]:
    modelslim = sorted(folder.glob("quant_model_weight*.safetensors*"), key=lambda p: p.suffix)
    usual = [folder / "model.safetensors", folder / "model.safetensors.index.json"]
    entry = next(
        p for p in [*modelslim * described, *([folder / named] if named else usual)] if p.exists()
    )
    if entry.suffix != ".json":
        return [str(entry.relative_to(folder))]
    return sorted(set(json.loads(entry.read_bytes())["weight_map"].values()))
