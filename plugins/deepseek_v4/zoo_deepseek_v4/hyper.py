"""Hyper-connections: how a block, or the head, reads the streams, and how a block writes them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from zoo_core.ops.linear import linear
from zoo_core.plugin import Checkpoint, Kernel, Launcher, Stored, Tensors, matrix, scale
from zoo_deepseek_v4.config import DeepseekV4Config
from zoo_deepseek_v4.kernels import hyper


@dataclass(frozen=True)
class HyperConnection:
    """All in FP32. `stored_as` is "hc_attn", "hc_ffn" or "hc_head", which only reads."""

    config: DeepseekV4Config
    stored_as: str

    @property
    def _name(self) -> str:
        return "head" if self.stored_as == "hc_head" else "hyper"

    @property
    def _sections(self) -> list[int]:
        """How many mixes each of the stored scales applies to."""
        streams = self.config.hc_mult
        return [streams] if self._name == "head" else [streams, streams, streams**2]

    def layout(self, prefix: str) -> dict[str, Stored]:
        count, stem = sum(self._sections), f"{prefix}{self.stored_as}"
        return {
            f"{stem}_fn": matrix(count, self.config.hc_mult * self.config.hidden_size),
            f"{stem}_base": Stored(shape=(count,)),
            f"{stem}_scale": scale(len(self._sections)),
        }

    def weights(self, checkpoint: Checkpoint, prefix: str) -> Tensors:
        stem = self.stored_as
        fn, base, scales = (
            checkpoint.read(f"{prefix}{stem}_{n}", torch.float32) for n in ("fn", "base", "scale")
        )
        each = torch.cat([s.expand(n) for s, n in zip(scales, self._sections, strict=True)])
        return {f"{stem}_fn": fn, f"{stem}_scale": each[None], f"{stem}_base": base[None]}

    def kernels(self) -> dict[str, Kernel]:
        c, count = self.config, sum(self._sections)
        kernels = {
            f"{self._name}_proj": linear(c.hc_mult * c.hidden_size, count, torch.float32),
            f"{self._name}_mixes": hyper.hyper_mixes(c, count),
            f"{self._name}_read": hyper.hyper_read(c, count),
        }
        if self._name == "head":
            return kernels
        return kernels | {"sinkhorn": hyper.sinkhorn(c), "hyper_write": hyper.hyper_write(c)}

    def read(self, launch: Launcher, streams: Tensor, weights: Tensors) -> tuple[Tensor, Tensor]:
        """One row a token, and the mixes that `write` needs."""
        fn, scales, base = (weights[f"{self.stored_as}_{n}"] for n in ("fn", "scale", "base"))
        product = launch(f"{self._name}_proj", streams, fn)
        mixes = launch(f"{self._name}_mixes", product, streams, scales, base)
        return launch(f"{self._name}_read", streams, mixes), mixes

    def write(self, launch: Launcher, branch: Tensor, streams: Tensor, mixes: Tensor) -> Tensor:
        matrix = launch("sinkhorn", mixes.view(len(mixes), -1, self.config.hc_mult))
        mixed: Tensor = launch("hyper_write", branch, streams, mixes, matrix.flatten(1))
        return mixed
