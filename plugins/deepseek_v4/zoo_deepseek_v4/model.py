"""DeepSeek V4: attention and experts, joined by hyper-connections over several streams."""

from dataclasses import replace
from functools import cache, partial

from torch import Tensor

from zoo_core.layers import Decoder, Embedding, Layer, Linear, Module, RMSNorm, weight
from zoo_core.ops.linear import linear
from zoo_core.plugin import Part, Spec, matrix
from zoo_deepseek_v4 import attention
from zoo_deepseek_v4.config import FP8, HEAVY, SLIDING, SPARSE, Attention, DeepseekV4Config
from zoo_deepseek_v4.hyper import HyperConnection, HyperHead
from zoo_deepseek_v4.moe import MixtureOfExperts
from zoo_deepseek_v4.names import other_names

_MTP = "mtp.0"


class DeepseekV4Layer(Layer):
    def __init__(self, c: DeepseekV4Config, spec: Spec, kind: Attention, hashed: bool) -> None:
        self.attn_norm = RMSNorm(c.hidden_size, c.rms_norm_eps, spec)
        self.hc_attn = HyperConnection(c, "hc_attn").stored_as("")
        self.attn = {
            SLIDING: attention.SlidingAttention,
            SPARSE: attention.CompressedSparseAttention,
            HEAVY: attention.HeavilyCompressedAttention,
        }[kind](c, spec)
        self.ffn_norm = RMSNorm(c.hidden_size, c.rms_norm_eps, spec)
        self.hc_ffn = HyperConnection(c, "hc_ffn").stored_as("")
        self.ffn = MixtureOfExperts(c, spec, hashed)
        self.kind = f"{self.attn.name}/{'hash' if hashed else 'learned'}"

    def attend(self, hidden: Tensor) -> Tensor:
        return self.hc_attn(hidden, self.attn_norm, self.attn)

    def feed_forward(self, hidden: Tensor) -> Tensor:
        return self.hc_ffn(hidden, self.ffn_norm, self.ffn)


class DeepseekV4Head(Module):
    """The MTP layer has its own mix and norm. Only ModelSlim stores it an LM head too."""

    def __init__(self, c: DeepseekV4Config, spec: Spec, prefix: str = "") -> None:
        stored = replace(matrix(c.vocab_size, c.hidden_size), optional=bool(prefix))
        name = f"{prefix}.head.weight" if prefix else "head.weight"
        self.weight = weight({name: stored}, spec.dtype, fallback="head.weight")
        self.lm_head = linear(c.hidden_size, c.vocab_size, spec.dtype)
        norm = RMSNorm(c.hidden_size, c.rms_norm_eps, spec)
        self.norm = norm.stored_as(f"{prefix}.norm" if prefix else "norm")
        self.head = HyperHead(c).stored_as(prefix)

    def forward(self, streams: Tensor) -> Tensor:
        return self.lm_head(self.norm(self.head(streams)), self.weight)


class MTPInput(Module):
    """Each stream is joined with the next token's embedding by itself, as a row of its own."""

    def __init__(self, c: DeepseekV4Config, spec: Spec) -> None:
        self.embed = Embedding(c, spec, f"{_MTP}.emb.tok_emb", copies=c.hc_mult, fallback="embed")
        self.width = c.hidden_size
        norm = RMSNorm(c.hidden_size, c.rms_norm_eps, spec)
        self.enorm, self.hnorm = norm.stored_as(f"{_MTP}.enorm"), norm.stored_as(f"{_MTP}.hnorm")
        self.draft_token_proj, self.draft_hidden_proj = (
            Linear(
                self.width, self.width, spec, residual=name == "h_proj", w8a8=False, storage=FP8
            ).stored_as(f"{_MTP}.{name}")
            for name in ("e_proj", "h_proj")
        )

    def forward(self, hidden: Tensor) -> Tensor:
        token = self.enorm(self.embed().view(-1, self.width))
        streams = self.hnorm(hidden.view(-1, self.width))
        return self.draft_hidden_proj(streams, self.draft_token_proj(token)).view_as(hidden)


def decoder(spec: Spec) -> Decoder:
    c = spec.parse(DeepseekV4Config)
    layer = cache(lambda kind, hashed: DeepseekV4Layer(c, spec, kind, hashed))
    embedding, count = Embedding(c, spec, "embed", copies=c.hc_mult), c.num_hidden_layers
    mtp: dict[Part, Module] = {
        "draft": MTPInput(c, spec),
        count: layer(SLIDING, False).stored_as(_MTP),
        "draft_head": DeepseekV4Head(c, spec, _MTP),
    }
    return Decoder(
        c,
        spec,
        [layer(c.attention_of(n), c.is_hashed(n)) for n in range(count)],
        embedding,
        DeepseekV4Head(c, spec),
        prefix="layers",
        mtp=mtp if c.has_mtp else None,
        alias=partial(other_names, tied=c.tie_word_embeddings),
        skip=() if spec.drafting else ("mtp.",),
    )
