"""The reference's own route to a checkpoint's values."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from zoo_core.errors import ZooError
from zoo_core.reference.quantized import scaled_blocks, unpacked_fp4

_PIECE_ELEMENTS = 2**21


class StoredTensors:
    """A checkpoint's tensors under the names of transformers' modules."""

    def __init__(
        self, folder: Path, rename: Callable[[str], str | None] = lambda name: name, **changes: Any
    ) -> None:
        """`rename` maps a stored name, or hides it; `changes` override config.json."""
        self.config: dict[str, Any] = json.loads((folder / "config.json").read_bytes()) | changes
        shards = {"model.safetensors"}
        if not (folder / "model.safetensors").exists():
            index = json.loads((folder / "model.safetensors.index.json").read_bytes())
            shards = set(index["weight_map"].values())
        self._files: dict[str, Path] = {}
        for shard in shards:
            with safe_open(folder / shard, "pt") as file:
                self._files |= dict.fromkeys(file.keys(), folder / shard)
        self._names = {rename(name): name for name in self._files}

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def __getitem__(self, name: str) -> Tensor:
        """The values, in FP32 unless they are integers."""
        tensor = self.stored(name)
        if self._scales_of(name) is not None:
            return torch.cat(list(self.pieces(name)))
        return tensor.float() if tensor.is_floating_point() else tensor

    def pieces(self, name: str) -> Iterator[Tensor]:
        """A matrix's values in FP32, some rows at a time: an LM head would take gigabytes."""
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
        return self._read(self._names[name])

    def _read(self, stored_name: str) -> Tensor:
        with safe_open(self._files[stored_name], "pt") as file:
            tensor: Tensor = file.get_tensor(stored_name)
        return tensor

    def _scales_of(self, name: str) -> Tensor | None:
        module, _, leaf = self._names[name].rpartition(".")
        for scales in (f"{module}.weight_scale_inv", f"{module}.scale"):
            if leaf == "weight" and scales in self._files:
                return self._read(scales)
        return None
