"""DeepSeek V3.2: sparse latent attention, then a dense MLP in the first layers, or experts."""

import torch
from torch import Tensor

from zoo_core.layers import (
    Decoder,
    Embedding,
    GatedMLP,
    Head,
    Module,
    PreNormLayer,
    RMSNorm,
    weight,
)
from zoo_core.ops.linear import linear
from zoo_core.ops.norm import rms_norm
from zoo_core.plugin import Part, Spec, matrix, scale
from zoo_deepseek_v3_2.attention import SparseLatentAttention
from zoo_deepseek_v3_2.config import DeepseekV32Config
from zoo_deepseek_v3_2.moe import MixtureOfExperts


class MTPInput(Module):
    """eh_proj of the next token's embedding and the model's final hidden state, side by side."""

    def __init__(self, c: DeepseekV32Config, spec: Spec, prefix: str) -> None:
        width, eps, dtype = c.hidden_size, c.rms_norm_eps, spec.dtype
        self.embed_tokens = Embedding(c, spec, f"{prefix}.embed_tokens")
        self.enorm = RMSNorm(width, eps, spec).stored_as(f"{prefix}.enorm")
        self.hnorm = RMSNorm(width, eps, spec).stored_as(f"{prefix}.hnorm")
        self.final_norm = weight({"model.norm.weight": scale(width)})
        both = {f"{prefix}.eh_proj.weight": matrix(width, 2 * width)}
        self.eh_proj = weight(both, dtype, lambda whole: whole.chunk(2, dim=1))
        self.draft_final_norm = rms_norm(width, eps, torch.float32)
        self.draft_token_proj = linear(width, width, dtype)
        self.draft_hidden_proj = linear(width, width, dtype, residual=True)

    def forward(self, hidden: Tensor) -> Tensor:
        token = self.enorm(self.embed_tokens())
        hidden = self.hnorm(self.draft_final_norm(hidden, self.final_norm))
        from_token = self.draft_token_proj(token, self.eh_proj[0])
        return self.draft_hidden_proj(hidden, self.eh_proj[1], from_token)


def decoder(spec: Spec) -> Decoder:
    c = spec.parse(DeepseekV32Config)
    norm, attention = RMSNorm(c.hidden_size, c.rms_norm_eps, spec), SparseLatentAttention(c, spec)
    moe = PreNormLayer(norm, attention, MixtureOfExperts(c, spec), "moe")
    mlp = GatedMLP(c.hidden_size, c.intermediate_size, spec)
    dense = PreNormLayer(norm, attention, mlp, "dense")
    count, prefix = c.num_hidden_layers, f"model.layers.{c.num_hidden_layers}"
    head, untied = f"{prefix}.shared_head", c.model_copy(update={"tie_word_embeddings": False})
    mtp: dict[Part, Module] = {
        "draft": MTPInput(c, spec, prefix),
        "draft_head": Head(untied, spec, norm.stored_as(f"{head}.norm"), f"{head}.head"),
        count: moe.stored_as(prefix),
    }
    layers = [dense if c.is_dense(n) else moe for n in range(count)]
    return Decoder(c, spec, layers, mtp=mtp if c.num_nextn_predict_layers else None)
