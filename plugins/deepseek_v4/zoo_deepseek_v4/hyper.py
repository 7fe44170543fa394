"""Hyper-connections: how a block, or the head, reads the streams, and how a block writes them."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from zoo_core.layers import Module, weight
from zoo_core.ops.linear import linear
from zoo_core.plugin import Stored, matrix, scale
from zoo_deepseek_v4.config import DeepseekV4Config
from zoo_deepseek_v4.kernels import hyper


class _Reader(Module):
    """All in FP32. Each of the stored scales applies to one of the `sections` of the mixes."""

    def __init__(self, c: DeepseekV4Config, stem: str, sections: Sequence[int]) -> None:
        def for_each_mix(scales: Tensor) -> Tensor:
            return torch.cat([s.expand(n) for s, n in zip(scales, sections, strict=True)])[None]

        count, width = sum(sections), c.hc_mult * c.hidden_size
        self.fn = weight({f"{stem}_fn": matrix(count, width)})
        self.base = weight({f"{stem}_base": Stored(shape=(count,))})
        scales = replace(scale(len(sections)), stress=(30.0, 5.0))  # would overflow a plain exp
        self.scale = weight({f"{stem}_scale": scales}, prepare=for_each_mix)
        self.hyper_proj = linear(width, count, torch.float32)
        self.hyper_mixes = hyper.hyper_mixes(c, count)
        self.hyper_read = hyper.hyper_read(c, count)

    def read(self, streams: Tensor) -> tuple[Tensor, Tensor]:
        product = self.hyper_proj(streams, self.fn, tile_rows=16)  # so narrow that it is one task
        mixes = self.hyper_mixes(product, streams, self.scale, self.base)
        return self.hyper_read(streams, mixes), mixes


class HyperHead(_Reader):
    """The streams -> one row a token."""

    names_kernels = True

    def __init__(self, c: DeepseekV4Config) -> None:
        super().__init__(c, "hc_head", [c.hc_mult])

    def forward(self, streams: Tensor) -> Tensor:
        return self.read(streams)[0]


class HyperConnection(_Reader):
    """The residual around a block: mHC, whose mixing matrix is doubly stochastic."""

    def __init__(self, c: DeepseekV4Config, stem: str) -> None:
        super().__init__(c, stem, [c.hc_mult, c.hc_mult, c.hc_mult**2])
        self.count, self.sinkhorn, self.hyper_write = (
            c.hc_mult,
            hyper.sinkhorn(c),
            hyper.hyper_write(c),
        )

    def forward(
        self, streams: Tensor, norm: Callable[[Tensor], Tensor], block: Callable[[Tensor], Tensor]
    ) -> Tensor:
        x, mixes = self.read(streams)
        mixing = self.sinkhorn(mixes.view(len(mixes), -1, self.count))  # beside the block's work
        branch = block(norm(x))
        self.launch.added(branch)
        return self.hyper_write(branch, streams, mixes, mixing.flatten(1))
