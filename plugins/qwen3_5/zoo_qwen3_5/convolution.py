"""The short causal convolution, and the few inputs that each sequence keeps for it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from zoo_core.ops.kv_cache import store_rows
from zoo_core.plugin import Cache, Kernel, Launcher, Step
from zoo_qwen3_5.kernels.convolution import short_convolution

_TILE_ROWS = 16


@dataclass(frozen=True)
class ShortConvolution:
    """Each sequence's latest inputs are in a ring by position, stored twice so that none wraps.

    A chunk's first few tokens reach back before it, so they join the ring and are convolved there.
    The rest find all their inputs in the chunk.
    """

    width: int
    taps: int

    @property
    def _lap(self) -> int:
        return 2 * (self.taps - 1)

    def kernels(self) -> dict[str, Kernel]:
        return {
            "convolution": short_convolution(self.width, self.taps),
            "keep_history": store_rows(self.width, torch.float32),
        }

    def cache(self) -> Cache:
        return Cache(self.width, torch.float32, rows_per_sequence=2 * self._lap)

    def __call__(
        self, launch: Launcher, x: Tensor, taps: Tensor, history: Tensor, step: Step
    ) -> Tensor:
        step.clear_new_sequences(history, 2 * self._lap)
        out = launch.blank(x.shape, x.dtype)
        first_moves, first_tiles, tiles, last_moves = step.derived(self, lambda: self._plan(step))
        launch("keep_history", x, first_moves, history)
        launch("convolution", history, taps, first_tiles, out, tile_rows=1)
        if len(tiles):
            launch("convolution", x, taps, tiles, out, tile_rows=_TILE_ROWS)
            launch("keep_history", x, last_moves, history)
        return out

    def _plan(self, step: Step) -> list[Tensor]:
        lag, lap = self.taps - 1, self._lap
        tables: list[list[tuple[int, ...]]] = [[], [], [], []]
        first_moves, first_tiles, tiles, last_moves = tables
        for chunk, row in zip(step.chunks, step.first_rows, strict=True):
            count, ring = len(chunk.token_ids), chunk.slot * 2 * lap
            firsts = range(min(lag, count))
            for moves, kept in ((first_moves, firsts), (last_moves, range(lag, count)[-lag:])):
                places = [(row + at, ring + (chunk.start + at) % lap) for at in kept]
                moves += [(source, place + copy) for source, place in places for copy in (0, lap)]
            first_tiles += [(row + at, 1, ring + (chunk.start + at - lag) % lap) for at in firsts]
            later = range(lag, count, _TILE_ROWS)
            tiles += [(row + at, min(_TILE_ROWS, count - at), row + at - lag) for at in later]
        return [step.table(rows) for rows in tables]
