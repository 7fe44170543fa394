"""Keep a twin's sizes apart, so that a kernel that takes one for another gives a wrong result."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import combinations, combinations_with_replacement
from typing import Any

HEADS = re.compile(".*heads|n_head|.*_groups")
WIDTHS = re.compile("hidden_size|n_embd|d_model|.*intermediate_size|n_inner|ffn_dim|.*_rank")
_DIMS, _FIXED = re.compile(".*head_dim"), re.compile(".*experts|vocab_size")
_STEPS = {_DIMS: 8, HEADS: 1, WIDTHS: 16}  # in FP32, these keep a row aligned
_DERIVED_DIM_MULTIPLE, _TRIES = 16, 12

Coincidence = tuple[tuple[str, ...], tuple[str, ...]]
"""Two products of sizes, by their keys, that are equal."""


def _sizes(config: Mapping[str, Any]) -> dict[str, int]:
    integers = {key: size for key, size in config.items() if type(size) is int and size > 1}
    patterns = *_STEPS, _FIXED
    return {key: n for key, n in integers.items() if any(p.fullmatch(key) for p in patterns)}


def _equal_products(config: Mapping[str, Any]) -> set[Coincidence]:
    """Each size that equals another, or a product of two others."""
    sizes, by_value = _sizes(config), defaultdict(list)
    for count in (1, 2):
        for keys in combinations_with_replacement(sorted(sizes), count):
            by_value[math.prod(sizes[key] for key in keys)].append(keys)
    pairs = (pair for same in by_value.values() for pair in combinations(same, 2))
    return {(first, second) for first, second in pairs if len(first) == 1}


def coincidences(twin: Mapping[str, Any], published: Mapping[str, Any]) -> set[Coincidence]:
    """Those that the published config does not have."""
    return _equal_products(twin) - _equal_products(published)


def resizable(twin: Mapping[str, Any]) -> list[str]:
    """In the order to try: a count of heads usually divides the larger ones, so it waits."""
    sizes = _sizes(twin)
    rising = sorted(sizes, key=sizes.__getitem__)
    dims, widths = (filter(pattern.fullmatch, rising) for pattern in (_DIMS, WIDTHS))
    return [*dims, *filter(HEADS.fullmatch, reversed(rising)), *widths]


def larger_sizes(
    key: str, twin: Mapping[str, Any], published: Mapping[str, Any]
) -> Iterator[dict[str, int]]:
    """Changes to this size that leave fewer coincidences, the smallest first.

    Sizes that are equal in both configs change together, since the model may need them equal.
    """
    tied = [
        k for k, n in _sizes(twin).items() if (n, published.get(k)) == (twin[key], published[key])
    ]
    step = next(step for pattern, step in _STEPS.items() if pattern.fullmatch(key))

    def count(config: Mapping[str, Any]) -> int:
        """Heads take more time than widths do, so they do not grow for what a width can mend."""
        kept = {k: v for k, v in config.items() if WIDTHS.fullmatch(key) or not WIDTHS.fullmatch(k)}
        return len(coincidences(kept, published))

    sizes = range(twin[key] + step, twin[key] + step * _TRIES, step)
    changes = [dict.fromkeys(tied, size) for size in sizes]
    if HEADS.fullmatch(key):  # heads that come in groups of these may have to grow with them
        groups = {k: n // twin[key] for k, n in _sizes(twin).items() if HEADS.fullmatch(k)}
        changes += [
            dict.fromkeys(tied, size) | {other: size * group}
            for size in sizes
            for other, group in groups.items()
            if group > 1
        ]
    for change in changes:
        if count(changed := {**twin, **change}) < count(twin) and _has_whole_heads(changed):
            yield change


def _has_whole_heads(config: Mapping[str, Any]) -> bool:
    """With no head_dim, a head's size is the width over the heads, and kernels need it aligned."""
    width = config.get("hidden_size") or config.get("n_embd") or 0
    heads = config.get("num_attention_heads") or config.get("n_head") or 1
    stated = any(key.endswith("head_dim") and value for key, value in config.items())
    return stated or width % (heads * _DERIVED_DIM_MULTIPLE) == 0
