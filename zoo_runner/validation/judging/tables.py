"""Check the tables that the host makes for a step, at positions up to the context limit.

No sequence can run that far, but its tables can be made, and no kernel can tell if they are wrong.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from zoo_core.errors import first_line
from zoo_core.plugin.rope import Rope
from zoo_core.plugin.step import PAGE_SIZE, Chunk, Step, pages_for
from zoo_runner.validation.cases.real_size_steps import RandomModel, targets_of
from zoo_runner.validation.expected.architecture import Rotary
from zoo_runner.validation.judging.judge import located
from zoo_runner.validation.report import Check

# Both sides round a frequency and an angle to FP32, so their distance grows with the angle.
_ROPE_LIMIT, _SMALL_ANGLE = 2e-6, 100.0
_HIGHEST_PAGE = 2**18
_CHECK = partial(Check, layer=None, stage="tables")


class _NotingStep(Step):
    def __init__(self, chunks: Sequence[Chunk]) -> None:
        super().__init__(chunks, torch.device("cpu"))
        self.angles: dict[Rope, Tensor] = {}

    def derived(self, key: Hashable, make: Callable[[], Any]) -> Any:
        value = super().derived(key, make)
        if isinstance(key, Rope):
            self.angles[key] = value
        return value


def table_checks(dry: RandomModel, rotaries: Sequence[Rotary]) -> Iterator[Check]:
    """One step has a chunk across each power of two, and decodes the last position."""
    limit = dry.network.config.context_limit
    spans = [(2**power - 1, 2**power + 1) for power in range(1, (limit - 1).bit_length())]
    chunks = [
        Chunk(
            [0] * (end - start), start, range(_HIGHEST_PAGE - slot, 0, -1)[: pages_for(end)], slot
        )
        for slot, (start, end) in enumerate([*spans, (limit - 1, limit)])
    ]
    step = _NotingStep(chunks)
    tokens = [(n, p) for n, chunk in enumerate(chunks) for p in range(chunk.start, chunk.end)]
    try:
        for target in targets_of(dry.network):
            dry.run(target, step)
        wrong = torch.tensor([not _is_right(step, row, *token) for row, token in enumerate(tokens)])
    except Exception as error:  # the plugin's code, which ran at a short context
        detail = f"a step at the context limit of {limit:,} tokens fails: {first_line(error)}"
        yield _CHECK(metric="error", error=torch.inf, limit=0.0, rows=0, detail=detail)
        return
    yield _check("wrong positions or pages", wrong.float(), 0.0, tokens)
    positions = torch.tensor([position for _, position in tokens], dtype=torch.float32)
    for rope, angles in step.angles.items():
        alike = [rotary for rotary in rotaries if 2 * len(rotary.frequencies) == rope.dim]
        if errors := [_rope_errors(angles[:, 0], rotary, positions) for rotary in alike]:
            nearest = min(errors, key=lambda each: float(each.max()))
            yield _check("RoPE's error over its angle", nearest, _ROPE_LIMIT, tokens)


def _is_right(step: Step, row: int, number: int, position: int) -> bool:
    pages, (page, offset) = step.chunks[number].pages, divmod(position, PAGE_SIZE)
    return bool(
        step.positions[row] == position
        and step.slot_mapping[0, row] == pages[page] * PAGE_SIZE + offset
        and step.block_table[number, : len(pages)].tolist() == list(pages)
        and step.visible_keys()[row].tolist() == [number, position + 1]
    )


def _rope_errors(ours: Tensor, rotary: Rotary, positions: Tensor) -> Tensor:
    angles = torch.outer(positions, torch.tensor(rotary.frequencies))
    cos, sin = angles.cos(), angles.sin()
    distance = (ours / rotary.magnitude - torch.cat([cos, cos, -sin, sin], 1)).abs()
    return (distance / angles.clamp(min=_SMALL_ANGLE).repeat(1, 4)).amax(1).nan_to_num(torch.inf)


def _check(metric: str, errors: Tensor, limit: float, tokens: list[tuple[int, int]]) -> Check:
    check = _CHECK(metric=metric, error=float(errors.max()), limit=limit, rows=len(errors))
    return replace(check, **located(errors, limit, tokens))
