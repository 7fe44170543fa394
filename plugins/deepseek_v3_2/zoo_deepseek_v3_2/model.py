"""DeepSeek V3 and V3.2: latent attention, then a dense MLP in the first layers, or experts."""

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
from zoo_deepseek_v3_2.attention import (
    DenseLatentAttention,
    LightningIndexer,
    SparseLatentAttention,
)
from zoo_deepseek_v3_2.config import DeepseekConfig, DeepseekV3Config, DeepseekV32Config
from zoo_deepseek_v3_2.moe import MixtureOfExperts


def decoder(spec: Spec) -> Decoder:
    c: DeepseekConfig
    attention: Module
    if spec.config["model_type"] == "deepseek_v3":
        c = spec.parse(DeepseekV3Config)
        attention = DenseLatentAttention(c, spec)
    else:
        c = spec.parse(DeepseekV32Config)
        attention = SparseLatentAttention(c, spec, LightningIndexer(c, spec))
    dense, moe = dense_and_moe(c, spec, attention)
    layers = [dense if c.is_dense(n) else moe for n in range(c.num_hidden_layers)]
    return Decoder(c, spec, layers, mtp=mtp_parts(c, spec, moe))


def dense_and_moe(
    c: DeepseekConfig, spec: Spec, attention: Module, suffix: str = ""
) -> tuple[PreNormLayer, PreNormLayer]:
    """The two kinds of layer that have this attention. `suffix` ends the names of the kinds."""
    norm = RMSNorm(c.hidden_size, c.rms_norm_eps, spec)
    mlp, experts = GatedMLP(c.hidden_size, c.intermediate_size, spec), MixtureOfExperts(c, spec)
    return (
        PreNormLayer(norm, attention, mlp, f"dense{suffix}"),
        PreNormLayer(norm, attention, experts, f"moe{suffix}"),
    )


def mtp_parts(
    c: DeepseekConfig, spec: Spec, layer: Module, shares_ends: bool = False
) -> dict[Part, Module] | None:
    """With `shares_ends`, a checkpoint may leave out the MTP layer's own embedding and head."""
    if not c.num_nextn_predict_layers:
        return None
    prefix, table = f"model.layers.{c.num_hidden_layers}", "model.embed_tokens"
    embedding = Embedding(
        c, spec, f"{prefix}.embed_tokens", fallback=table if shares_ends else None
    )
    norm = RMSNorm(c.hidden_size, c.rms_norm_eps, spec).stored_as(f"{prefix}.shared_head.norm")
    tied = c.model_copy(update={"tie_word_embeddings": shares_ends})
    main_head = table if c.tie_word_embeddings else "lm_head"
    return {
        "draft": MTPInput(
            c,
            spec,
            embedding,
            enorm=f"{prefix}.enorm",
            hnorm=f"{prefix}.hnorm",
            projection=f"{prefix}.eh_proj",
        ),
        "draft_head": Head(tied, spec, norm, f"{prefix}.shared_head.head", tied_to=main_head),
        c.num_hidden_layers: layer.stored_as(prefix),
    }
