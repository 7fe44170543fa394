"""Write a real checkpoint folder of seeded weights in which every tensor matters."""

import json
import math
import zlib
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from zoo_core import progress
from zoo_core.checkpoint.layout import Layout, Stored
from zoo_core.checkpoint.shards import INDEX_FILE
from zoo_core.errors import ZooError, first_line

_SHARD_ELEMENTS = 2**28
_DRAW_ELEMENTS = 2**16
_WRITERS = 2  # each holds a shard in memory


def write_synthetic(folder: Path, config: Mapping[str, Any], layout: Layout, seed: int) -> None:
    shards = list(_shards(layout))
    files = [f"model-{n:05}-of-{len(shards):05}.safetensors" for n in range(1, len(shards) + 1)]
    weight_map = {name: file for file, names in zip(files, shards, strict=True) for name in names}

    def write(file: str, names: list[str]) -> None:
        tensors = {name: _draw(name, layout[name], seed) for name in names}
        save_file(tensors, folder / file, metadata={"format": "pt"})

    progress.status("Drawing synthetic weights")
    try:
        (folder / "config.json").write_text(json.dumps(dict(config), indent=2))
        with ThreadPoolExecutor(_WRITERS) as pool:
            for number, _ in enumerate(pool.map(write, files, shards), start=1):
                progress.status(f"Drawing synthetic weights: {number} of {len(shards)} shards done")
        (folder / INDEX_FILE).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    except (OSError, SafetensorError) as error:
        raise ZooError(f"cannot write weights to {folder}: {first_line(error)}") from error


def _shards(layout: Layout) -> Iterator[list[str]]:
    names: list[str] = []
    elements = 0
    for name, stored in layout.items():
        if stored.optional:
            continue
        if names and elements + math.prod(stored.shape) > _SHARD_ELEMENTS:
            yield names
            names, elements = [], 0
        names.append(name)
        elements += math.prod(stored.shape)
    yield names


@cache
def _normal_quantiles() -> torch.Tensor:
    quantiles: torch.Tensor = torch.special.ndtri((torch.arange(2**16) + 0.5) / 2**16)
    return quantiles


def _draw(name: str, stored: Stored, seed: int) -> torch.Tensor:
    """Random bits index a table of quantiles: billions of draws take seconds, not a minute."""
    bits = np.random.SFC64([seed, zlib.crc32(name.encode())])
    table = (stored.mean + stored.std * _normal_quantiles()).bfloat16().view(torch.int16).numpy()
    values = np.empty(math.prod(stored.shape), np.int16)
    for start in range(0, len(values), _DRAW_ELEMENTS):
        piece = values[start : start + _DRAW_ELEMENTS]
        indices = bits.random_raw(len(piece) // 4 + 1).view(np.uint16)[: len(piece)]
        table.take(indices, out=piece, mode="wrap")
    return torch.from_numpy(values).view(torch.bfloat16).view(stored.shape)
