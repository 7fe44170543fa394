"""Stress initialisation: weights and inputs that reach clamps, epsilons and overflows."""

import zlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load, save
from torch import Tensor

from zoo_core.plugin.layout import Layout, Stored
from zoo_core.reference.conditions import Place
from zoo_runner.checkpoint.synthetic import EvenlySpaced
from zoo_runner.validation.cases.workload import Workload

_STD_FACTORS = {"weight": 20.0, "bias": 0.1}
# A norm's epsilon matters where a row's mean square is near it, and below that it lets a small row
# stay small. So these reach the norms inside a stage too, and give soft attention beside sharp.
_INPUT_SCALES = torch.tensor([1.0, 1e-3, 1.0, 2e-4, 1e-8, 1.0, 2e-4, 2e-7, 1.0, 2e-5, 1e-8])
_SMALLEST_SCALE, _SMALLEST_EVERY = 1e-11, 13  # for the epsilon of a third norm in a row
# A whole tile of keys that score far below the earlier ones, which only a running maximum survives.
_SMALL_KEYS, _SMALL_KEYS_SCALE = slice(1024, 1536), 1e-8
_CROWDED_NOISE = 0.05
ROW_SCALE_STD = 0.5  # of a logarithm


def stress_weights(layout: Layout) -> Layout:
    """Large norm weights reach clamps, and give attention scores that would overflow an exp.

    Biases shrink, so that a router's does not keep any expert from being chosen.
    """

    def stressed(name: str, stored: Stored) -> Stored:
        if stored.stress_range:
            return EvenlySpaced(**vars(stored))
        if own := stored.stress or stored.harsh:
            return replace(stored, mean=own[0], std=own[1])
        factor = next((by for ending, by in _STD_FACTORS.items() if name.endswith(ending)), 1.0)
        return replace(stored, std=stored.std * factor) if len(stored.shape) == 1 else stored

    return {name: stressed(name, stored) for name, stored in layout.items()}


def vary_row_scales(folder: Path, config: Mapping[str, Any]) -> None:
    """Give the rows of a checkpoint's matrices different sizes, as trained ones have.

    A router's stay alike, or some experts would never be chosen.
    """
    routers = {count for key, count in config.items() if key.endswith("experts")}
    for number, file in enumerate(sorted(folder.glob("*.safetensors"))):
        tensors, generator = load(file.read_bytes()), torch.Generator().manual_seed(number)
        for _, tensor in sorted(tensors.items()):
            if tensor.dtype == torch.bfloat16 and tensor.dim() == 2 and len(tensor) not in routers:
                logs = torch.randn(len(tensor), 1, generator=generator) * ROW_SCALE_STD
                tensor *= (logs - ROW_SCALE_STD**2).exp()  # which keeps the mean square
        file.write_bytes(save(tensors, {"format": "pt"}))


def vary_input_scale(workload: Workload, place: Place, stream: Tensor) -> Tensor:
    """Feed every stage random rows of many sizes. A real stream would favour a few experts."""
    generator = torch.Generator().manual_seed(zlib.crc32(repr(place).encode()))
    values = torch.randn(stream.shape, generator=generator)
    if place.stage == "mlp" and place.rows.stop == sum(map(len, workload.texts)):
        return values[0] + _CROWDED_NOISE * values  # the last text's rows choose the same experts
    rows = torch.arange(place.rows.start, place.rows.stop)
    scales = _INPUT_SCALES[rows % len(_INPUT_SCALES), None]
    if place.stage == "attention":  # an MLP's output would vanish in the rounding of such a row
        scales[rows % _SMALLEST_EVERY == 0] = _SMALLEST_SCALE
        if len(stream) > _SMALL_KEYS.stop:
            scales[_SMALL_KEYS].clamp_(max=_SMALL_KEYS_SCALE)
    return values * scales


def zero_some_rows(workload: Workload, place: Place, stream: Tensor) -> Tensor:
    """A row of zeros has no largest value to quantise by."""
    return stream * (torch.arange(place.rows.start, place.rows.stop) % 13 != 3)[:, None]
