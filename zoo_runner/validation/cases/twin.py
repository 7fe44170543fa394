"""A model's twin: the same layers, experts and thresholds, with matrices thin enough to run long.

Sizes are found by the endings that transformers' configs give them, so a plugin needs no code for
this. The plugin has the last word: a change that it refuses is left out.
"""

import re
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch

from zoo_core.errors import ZooError
from zoo_core.plugin.config import flattened
from zoo_core.plugin.kernel import Kernel
from zoo_core.plugin.layout import stored_elements
from zoo_core.plugin.quantization import is_int8
from zoo_core.plugin.step import PAGE_SIZE
from zoo_runner.execution.network import Network
from zoo_runner.execution.source import Source
from zoo_runner.execution.tiles import Tiles, retiled
from zoo_runner.validation.cases import coincidences

Config = dict[str, Any]

LONGEST_REACH = 8192  # transformers' attention needs memory in the square of the context
_HIGHEST_THRESHOLD = LONGEST_REACH // 2  # which leaves room to lap a window's ring
_MOST_ELEMENTS = 2**28
_DEPTH = re.compile("num_hidden_layers|n_layers?|num_layers")
_THRESHOLD = re.compile(r".*(window|window_size|chunk_size|topk|top_k)")
_AS_PUBLISHED = re.compile(f"{_DEPTH.pattern}|{_THRESHOLD.pattern}|.*expert.*|.*layer_types")
_WIDTHS = {
    re.compile("hidden_size|n_embd|d_model"): 128,
    re.compile(".+_intermediate_size"): 96,
    re.compile("intermediate_size|n_inner|ffn_dim"): 160,
    re.compile(".*_rank"): 64,
}
_VOCABULARY = 1000
_SMALL_BLOCKS = {"task_columns": 32, "tasks_per_body": 3, "keys_per_task": PAGE_SIZE}
_SUM_EPSILON = 1e-2  # beside a sum of about 1, a published epsilon is lost in rounding


class SmallBlocks(Tiles):
    """Gives a thin projection several blocks of columns, with a ragged last one, and attention
    several of its longest tiles.
    """

    def applied_to(self, kernel: Kernel, rows: int) -> Kernel:
        offered = kernel.op.tilings if kernel.op else {}
        return retiled(kernel, {key: size for key, size in _SMALL_BLOCKS.items() if key in offered})


def with_depth(config: Mapping[str, Any], layers: int) -> Config:
    """transformers wants its lists of each layer's type to be as long as the model is deep."""
    depth = dict.fromkeys(filter(_DEPTH.fullmatch, config), layers)
    return {**config, **{key: config[key][:layers] for key in _per_layer(config)}, **depth}


def depth_of(config: Mapping[str, Any]) -> int | None:
    return next(iter(_integers(config, _DEPTH).values()), None)


def _per_layer(config: Mapping[str, Any]) -> list[str]:
    return [key for key in config if key.endswith("layer_types") and config[key]]


def thresholds(config: Mapping[str, Any]) -> dict[str, int]:
    """The settings, such as a window, that change nothing until a sequence is that long."""
    config = flattened(config)
    switched_on = (key for key in config if config.get(f"use_{key}", True))
    return _integers({key: config[key] for key in switched_on}, _THRESHOLD)


def _integers(config: Mapping[str, Any], pattern: re.Pattern[str] | str) -> dict[str, int]:
    return {k: v for k, v in config.items() if type(v) is int and re.fullmatch(pattern, k)}


def twin_network(
    source: Source,
    model: Network,
    build: Callable[[Config], Network],
    depth: Callable[[Network], int],
    stored_types: bool,
    distinct_sizes: bool,
) -> Network:
    """Try all the changes at once, and then each group that is still missing.

    With `stored_types`, the projections of an INT8 checkpoint keep their types.
    """
    config = {
        k: None if k.endswith("_token_id") else v for k, v in flattened(source.config).items()
    }
    if not (stored_types and is_int8(config)):
        config.pop("quantization_config", None)  # how weights are stored is for the model's own run
    if source.named and source.weights is None:  # some bring each kind of layer sooner
        kept = (key for key in source.named.reductions if not _AS_PUBLISHED.fullmatch(key))
        if sooner := {key: source.named.reductions[key] for key in kept}:
            model = build(config := config | sooner)
    config = with_depth(config, min(depth(model), len(model.layers)))
    network, published = None, config
    groups = _changes(config, 1)
    changes = [[dict(ChainMap(*groups))], *([change] for change in groups[:-1])]
    changes.append([_changes(config, scale)[-1] for scale in (1, 2, 4, 8)])
    for alternatives in changes:
        for change in alternatives:
            with suppress(ZooError):
                if config | change != config:
                    network, config = build(config | change), config | change
                break
    # Several rounds, since one size's change can make room for another's.
    for key in coincidences.resizable(config) * 3 if distinct_sizes else ():
        for change in coincidences.larger_sizes(key, config, published):
            with suppress(ZooError):
                network, config = build(config | change), config | change
                break
    network = network or build(config)
    if (size := stored_elements(network.layout)) > _MOST_ELEMENTS:
        raise ZooError(f"it would still have {size:,} parameters")
    return network


def _changes(config: Config, scale: int) -> list[Config]:
    """Groups of settings that only make sense together. The heads come last."""
    widths = {
        key: min(size, most)
        for pattern, most in _WIDTHS.items()
        for key, size in _integers(config, pattern).items()
    }
    dims = _integers(config, ".*head_dim")
    return [
        {key: min(size, _HIGHEST_THRESHOLD) for key, size in thresholds(config).items()},
        {key: min(size, _VOCABULARY) for key, size in _integers(config, "vocab_size").items()},
        widths,
        {key: _SUM_EPSILON for key in config if key.endswith("_eps") and "norm" not in key},
        {key: size // _common_divisor(list(dims.values())) for key, size in dims.items()},
        dict(_fewer_heads(config, scale)),
    ]


def _common_divisor(dims: list[int]) -> int:
    """A power of two that takes the widest head down towards 32, and leaves multiples of 8."""
    divisor = 1
    while max(dims) > 32 * divisor and not any(dim % (16 * divisor) for dim in dims):
        divisor *= 2
    return divisor


def _fewer_heads(config: Config, scale: int) -> Iterator[tuple[str, int]]:
    """Two of each. Where heads come in groups, four in two groups tell a head from its group."""
    counts = _integers(config, coincidences.HEADS)
    heads = counts.get("num_attention_heads")
    grouped = any(
        re.search("key_(value_)?heads", k) and n not in (1, heads) for k, n in counts.items()
    )
    for key, count in counts.items():
        in_groups = grouped and not re.search("key_(value_)?heads|_groups", key)
        yield key, min(count, (4 if in_groups else 2) * scale)


@contextmanager
def small_arithmetic() -> Iterator[None]:
    """A twin's tiles are too small to share among threads, and its sharp softmaxes are full of
    subnormal numbers, which slow a processor down many times over.
    """
    threads = torch.get_num_threads()
    flushed = not torch.tensor(torch.finfo().tiny) / 2  # torch can only set it
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(flushed)
        torch.set_num_threads(threads)
