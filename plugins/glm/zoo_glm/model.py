"""GLM-5: DeepSeek V3.2's layers, of which some may share an earlier layer's choice of positions."""

import torch
from torch import Tensor

from zoo_core.layers import Decoder, Module
from zoo_core.ops.selection import padded_count
from zoo_core.plugin import Spec
from zoo_deepseek_v3_2.attention import LightningIndexer, SparseLatentAttention
from zoo_deepseek_v3_2.model import dense_and_moe, mtp_parts
from zoo_glm.config import GlmConfig


class Indexer(LightningIndexer):
    def forward(self, x: Tensor, q_latent: Tensor) -> Tensor:
        self.step.handed["keys"] = selected = super().forward(x, q_latent)
        return selected


class SharedIndexer(Module):
    """The positions that the latest `Indexer` selected."""

    def __init__(self, c: GlmConfig) -> None:
        self.count = padded_count(c.index_topk)

    def forward(self, x: Tensor, q_latent: Tensor) -> Tensor:
        return self.launch.received(self.step, "keys", [len(x), self.count], torch.int32)


def decoder(spec: Spec) -> Decoder:
    c = spec.parse(GlmConfig)
    own = SparseLatentAttention(c, spec, Indexer(c, spec, interleaved=True))
    shared = SparseLatentAttention(c, spec, SharedIndexer(c))
    with_indexer, without = dense_and_moe(c, spec, own), dense_and_moe(c, spec, shared, "/shared")
    layers = []
    for number in range(c.num_hidden_layers):
        dense, moe = with_indexer if c.has_indexer(number) else without
        layers.append(dense if c.is_dense(number) else moe)
    return Decoder(c, spec, layers, mtp=mtp_parts(c, spec, with_indexer[1], shares_ends=True))
