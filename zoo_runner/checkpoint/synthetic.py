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

from zoo_core.errors import ZooError, first_line
from zoo_core.host import progress
from zoo_core.host.resources import require_disk
from zoo_core.plugin.layout import Layout, Stored
from zoo_runner.checkpoint import quantized
from zoo_runner.checkpoint.schemes import DESCRIPTION
from zoo_runner.checkpoint.shards import INDEX_FILE

# Goldens hold a digest of these files, so a listed model must go on getting the same bytes.
SYNTHETIC_VERSION = 1

_SHARD_ELEMENTS = 2**28
_DRAW_ELEMENTS = 2**16
_FP8_STD = 100.0  # the largest quantile then stays below 448
_FP4_STD = 2.93  # of its 16 values, drawn evenly
_STATIC_STEP = 0.02  # so that a few normalised inputs are clamped at each end
_BYTES = {"float": 2.0, "fp8": 1.0, "fp8_e8m0": 1.0, "fp4": 17 / 32}
_WRITERS = 2  # each holds a shard in memory


class EvenlySpaced(Stored):
    """A tensor that is not drawn, but runs from one end of its `stress_range` to the other."""


def write_synthetic(
    folder: Path,
    config: Mapping[str, Any],
    layout: Layout,
    seed: int,
    fp8_block: tuple[int, int] | None = None,
    shard_tensors: int | None = None,
) -> None:
    required = [stored for stored in layout.values() if not stored.optional]
    size = sum(math.prod(s.shape) * _bytes_of(s, fp8_block is not None) for s in required)
    require_disk(int(size), folder, "writing synthetic weights")
    shards = list(_shards(layout, shard_tensors))
    files = [f"model-{n:05}-of-{len(shards):05}.safetensors" for n in range(1, len(shards) + 1)]
    weight_map: dict[str, str] = {}

    def write(file: str, names: list[str]) -> None:
        tensors: dict[str, torch.Tensor] = {}
        for name in names:
            tensors |= _as_stored(name, layout[name], seed, fp8_block)
        save_file(tensors, folder / file, metadata={"format": "pt"})
        weight_map.update(dict.fromkeys(tensors, file))

    progress.status("Drawing synthetic weights")
    try:
        (folder / "config.json").write_text(json.dumps(dict(config), indent=2))
        with ThreadPoolExecutor(_WRITERS) as pool:
            for number, _ in enumerate(pool.map(write, files, shards), start=1):
                if not shard_tensors:  # small shards take no time
                    progress.status(f"Drawing synthetic weights: shard {number} of {len(shards)}")
        (folder / INDEX_FILE).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
        if any(stored.scheme for stored in required):
            types = {n: s.scheme or "FLOAT" for n, s in layout.items() if not s.optional}
            (folder / DESCRIPTION).write_text(json.dumps(types))
    except (OSError, SafetensorError) as error:
        raise ZooError(f"cannot write weights to {folder}: {first_line(error)}") from error


def _bytes_of(stored: Stored, quantised: bool) -> float:
    if stored.dtype:
        return stored.dtype.itemsize
    return _BYTES[stored.storage if quantised else "float"]


def _shards(layout: Layout, most_tensors: int | None) -> Iterator[list[str]]:
    names: list[str] = []
    elements = 0
    for name, stored in layout.items():
        if stored.optional:
            continue
        full = len(names) == most_tensors or elements + math.prod(stored.shape) > _SHARD_ELEMENTS
        if names and full:
            yield names
            names, elements = [], 0
        names.append(name)
        elements += math.prod(stored.shape)
    yield names


@cache
def _normal_quantiles() -> torch.Tensor:
    quantiles: torch.Tensor = torch.special.ndtri((torch.arange(2**16) + 0.5) / 2**16)
    return quantiles


def _as_stored(
    name: str, stored: Stored, seed: int, fp8_block: tuple[int, int] | None
) -> dict[str, torch.Tensor]:
    bits = np.random.SFC64([seed, zlib.crc32(name.encode())])
    if isinstance(stored, EvenlySpaced) and stored.stress_range:
        values = torch.linspace(*stored.stress_range, math.prod(stored.shape))
        return {name: values.bfloat16().view(stored.shape)}
    if stored.dtype:
        values = stored.mean + stored.std * _normal_quantiles()
        if stored.choices:
            values = torch.tensor(stored.choices)[torch.arange(2**16) % len(stored.choices)]
        return {name: _draw(values.to(stored.dtype), stored.shape, bits)}
    if stored.ids_below is not None:
        return {name: draw_ids(stored, int(bits.random_raw()) // 2)}
    if stored.scheme:
        return _as_modelslim_stores(name.removesuffix("weight"), stored, bits)
    if fp8_block is None or stored.storage == "float":
        values = stored.mean + stored.std * _normal_quantiles()
        return {name: _draw(values.bfloat16(), stored.shape, bits)}
    if stored.storage == "fp4":
        block, code_std = quantized.FP4_BLOCK, _FP4_STD
        every_byte = torch.arange(2**16).to(torch.int8)
        codes = _draw(every_byte, (stored.shape[0], stored.shape[1] // 2), bits)
    else:
        block, code_std = fp8_block, _FP8_STD
        codes = _draw((code_std * _normal_quantiles()).to(torch.float8_e4m3fn), stored.shape, bits)
    # Scales that differ widely, so that taking a neighbouring block's shows.
    scales = torch.linspace(0.25, 1.65, 2**16) * stored.std / code_std
    float_name, e8m0_name = quantized.scale_names(name)
    grid = quantized.scale_grid(stored.shape, block)
    if stored.storage == "fp8":
        return {name: codes, float_name: _draw(scales, grid, bits)}
    return {name: codes, e8m0_name: _draw(scales.to(torch.float8_e8m0fnu), grid, bits)}


def _as_modelslim_stores(
    module: str, stored: Stored, bits: np.random.SFC64
) -> dict[str, torch.Tensor]:
    rows, spread = stored.shape[0], torch.linspace(0.5, 1.5, 2**16)
    highest = 7 if stored.scheme == "W4A8_DYNAMIC" else 127
    code_std = highest / 3
    table = (code_std * _normal_quantiles()).round().clamp(-highest - 1, highest).to(torch.int8)
    codes = _draw(table, stored.shape, bits)
    scales = _draw(spread * stored.std / code_std, (rows, 1), bits)
    if stored.scheme == "W4A8_DYNAMIC" and rows % 2 == 0:
        codes = codes[0::2] & 15 | codes[1::2] << 4
    if stored.scheme != "W8A8":
        return {f"{module}weight": codes, f"{module}weight_scale": scales}
    step = _draw(spread * _STATIC_STEP, (1,), bits)
    offset = _draw(torch.linspace(-30, 30, 2**16).round(), (1,), bits)
    tensors = {
        "weight": codes,
        "input_scale": step,
        "input_offset": offset,
        "deq_scale": step * scales[:, 0],
        "quant_bias": (-offset * codes.sum(1)).int(),
    }
    return {module + suffix: tensor for suffix, tensor in tensors.items()}


def draw_ids(stored: Stored, seed: int) -> torch.Tensor:
    assert stored.ids_below
    rows, count = stored.shape
    generator = torch.Generator().manual_seed(seed)
    return torch.rand(rows, stored.ids_below, generator=generator).topk(count).indices


def _draw(table: torch.Tensor, shape: tuple[int, ...], bits: np.random.SFC64) -> torch.Tensor:
    """Random bits index a table of 65,536 values: billions of draws take seconds, not a minute."""
    entries = table.view(torch.uint8).numpy().view(f"u{table.element_size()}")
    values = np.empty(math.prod(shape), entries.dtype)
    for start in range(0, len(values), _DRAW_ELEMENTS):
        piece = values[start : start + _DRAW_ELEMENTS]
        indices = bits.random_raw(len(piece) // 4 + 1).view(np.uint16)[: len(piece)]
        entries.take(indices, out=piece, mode="wrap")
    return torch.from_numpy(values).view(table.dtype).view(shape)
