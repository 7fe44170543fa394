"""The short causal convolution, and the few inputs that each sequence keeps for it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from zoo_core.layers.declarations import cache, weight
from zoo_core.layers.module import Module
from zoo_core.ops.activations import Activation
from zoo_core.ops.convolution import short_convolution
from zoo_core.ops.kv_cache import store_rows
from zoo_core.plugin import Spec, Stored

_TILE_ROWS = 16


class CausalConv1d(Module):
    """x [tokens, channels] in FP32 -> each channel convolved with its last `taps` inputs.

    `taps` is at least 2. `sections` are runs of channels that are each sharded alone.

    Each sequence's latest inputs are in a ring by position, stored twice so that none wraps. A
    chunk's first few tokens reach back before it, so they join the ring and are convolved there.
    The rest find all their inputs in the chunk.
    """

    def __init__(
        self,
        sections: Sequence[int],
        taps: int,
        spec: Spec,
        *,
        bias: bool = False,
        activation: Activation | None = "silu",
    ) -> None:
        def own_columns(whole: Tensor) -> Tensor:
            by_channel = torch.split(whole.view(len(whole), -1), [*sections])
            return torch.cat([*map(spec.ranks.shard, by_channel)]).T

        channels = sum(sections)
        self.lag, width = taps - 1, channels // spec.ranks.count
        self.weight = weight(Stored(shape=(channels, 1, taps), std=taps**-0.5), prepare=own_columns)
        self.bias = (
            weight(Stored(shape=(channels,), std=0.3), prepare=own_columns) if bias else None
        )
        self.history = cache(width, torch.float32, rows_per_sequence=4 * self.lag)
        self.convolution = short_convolution(width, taps, bias, activation)
        self.keep_history = store_rows(width, torch.float32, copies=2)

    def forward(self, x: Tensor) -> Tensor:
        self.step.clear_new_sequences(self.history, 4 * self.lag)
        out = self.launch.blank(x.shape, x.dtype)
        first_moves, first_tiles, tiles, last_moves = self.step.derived("conv1d", self._plan)
        self.keep_history(x, first_moves, self.history)
        self.convolution(self.history, self.weight, self.bias, first_tiles, out, tile_rows=1)
        if len(tiles):
            self.convolution(x, self.weight, self.bias, tiles, out, tile_rows=_TILE_ROWS)
            self.keep_history(x, last_moves, self.history)
        return out

    def _plan(self) -> list[Tensor]:
        step, lag, lap = self.step, self.lag, 2 * self.lag
        tables: list[list[tuple[int, ...]]] = [[], [], [], []]
        first_moves, first_tiles, tiles, last_moves = tables
        for chunk, row in zip(step.chunks, step.first_rows, strict=True):
            count, ring = len(chunk.token_ids), chunk.slot * 2 * lap
            firsts = range(min(lag, count))
            for moves, kept in ((first_moves, firsts), (last_moves, range(lag, count)[-lag:])):
                places = [(row + at, ring + (chunk.start + at) % lap) for at in kept]
                moves += [(source, place, place + lap) for source, place in places]
            first_tiles += [(row + at, 1, ring + (chunk.start + at - lag) % lap) for at in firsts]
            later = range(lag, count, _TILE_ROWS)
            tiles += [(row + at, min(_TILE_ROWS, count - at), row + at - lag) for at in later]
        return [step.table(rows) for rows in tables]
