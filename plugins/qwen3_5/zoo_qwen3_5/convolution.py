"""The short causal convolution, and the few inputs that each sequence keeps for it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from zoo_core.ops.kv_cache import store_rows
from zoo_core.plugin import Cache, Kernel, Launcher, Step
from zoo_qwen3_5.kernels.convolution import short_convolution

_PREFILL_ROWS = 16  # more than any history, so that only a chunk's first tile reads the ring


@dataclass(frozen=True)
class ShortConvolution:
    """The history is a ring by position, stored twice so that it always reads as one load."""

    width: int
    taps: int

    @property
    def _lag(self) -> int:
        return self.taps - 1

    def kernels(self) -> dict[str, Kernel]:
        return {
            "convolution": short_convolution(self.width, self.taps),
            "keep_history": store_rows(self.width, torch.float32),
        }

    def cache(self) -> Cache:
        return Cache(self.width, torch.float32, rows_per_sequence=2 * self._lag)

    def __call__(
        self, launch: Launcher, x: Tensor, taps: Tensor, history: Tensor, step: Step
    ) -> Tensor:
        step.clear_new_sequences(history, 2 * self._lag)
        out = launch.blank(x.shape, x.dtype)
        tiles_by_height, moves = step.derived(self, lambda: self._plan(step))
        for height, tiles in tiles_by_height.items():
            launch("convolution", x, taps, history, tiles, out, tile_rows=height)
        launch("keep_history", x, moves, history)
        return out

    def _plan(self, step: Step) -> tuple[dict[int, Tensor], Tensor]:
        lag, moves = self._lag, []
        tiles: dict[int, list[tuple[int, int, int]]] = {}
        for chunk, row in zip(step.chunks, step.first_rows, strict=True):
            count, ring = len(chunk.token_ids), chunk.slot * 2 * lag
            height = 1 if count == 1 else _PREFILL_ROWS
            tiles.setdefault(height, []).extend(
                (row + at, min(height, count - at), -1 if at else ring + chunk.start % lag)
                for at in range(0, count, height)
            )
            moves += [
                (row + at, ring + (chunk.start + at) % lag + copy)
                for at in range(max(count - lag, 0), count)
                for copy in (0, lag)
            ]
        return {height: step.table(rows) for height, rows in tiles.items()}, step.table(moves)
