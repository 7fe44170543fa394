"""DeepSeek V3.2: sparse latent attention, then a dense MLP in the first layers, or experts."""

from zoo_core.layers import (
    Decoder,
    Embedding,
    GatedMLP,
    Head,
    Module,
    MTPInput,
    PreNormLayer,
    RMSNorm,
)
from zoo_core.plugin import Part, Spec
from zoo_deepseek_v3_2.attention import SparseLatentAttention
from zoo_deepseek_v3_2.config import DeepseekV32Config
from zoo_deepseek_v3_2.moe import MixtureOfExperts


def decoder(spec: Spec) -> Decoder:
    c = spec.parse(DeepseekV32Config)
    norm, attention = RMSNorm(c.hidden_size, c.rms_norm_eps, spec), SparseLatentAttention(c, spec)
    moe = PreNormLayer(norm, attention, MixtureOfExperts(c, spec), "moe")
    mlp = GatedMLP(c.hidden_size, c.intermediate_size, spec)
    dense = PreNormLayer(norm, attention, mlp, "dense")
    count, prefix = c.num_hidden_layers, f"model.layers.{c.num_hidden_layers}"
    head, untied = f"{prefix}.shared_head", c.model_copy(update={"tie_word_embeddings": False})
    mtp: dict[Part, Module] = {
        "draft": MTPInput(
            c,
            spec,
            Embedding(c, spec, f"{prefix}.embed_tokens"),
            enorm=f"{prefix}.enorm",
            hnorm=f"{prefix}.hnorm",
            projection=f"{prefix}.eh_proj",
        ),
        "draft_head": Head(untied, spec, norm.stored_as(f"{head}.norm"), f"{head}.head"),
        count: moe.stored_as(prefix),
    }
    layers = [dense if c.is_dense(n) else moe for n in range(count)]
    return Decoder(c, spec, layers, mtp=mtp if c.num_nextn_predict_layers else None)
