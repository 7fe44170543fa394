"""The names that transformers gives to DeepSeek's tensors."""

from functools import lru_cache

# In order, since some match what an earlier one has made.
_MODULES = {
    ".attn_norm.": ".input_layernorm.",
    ".ffn_norm.": ".post_attention_layernorm.",
    ".hc_attn_": ".attn_hc.",
    ".hc_ffn_": ".ffn_hc.",
    ".attn_sink": ".sinks",
    ".attn.": ".self_attn.",
    ".ffn.": ".mlp.",
    ".indexer.compressor.": ".indexer.",
    ".indexer.": ".compressor.indexer.",
    ".weights_proj.": ".scorer.weights_proj.",
    ".norm.": ".kv_norm.",
    ".q_norm.": ".q_a_norm.",
    ".ape": ".position_bias",
    ".gate.bias": ".gate.e_score_correction_bias",
    **{f".w{name}.": f".{name}_proj." for name in ("q_a", "q_b", "o_a", "o_b", "kv", "gate")},
    ".w1.": ".gate_proj.",
    ".w2.": ".down_proj.",
    ".w3.": ".up_proj.",
}
_EMBEDDING, _HEAD = ("embed.weight", "embed_tokens.weight"), ("head.weight", "lm_head.weight")


@lru_cache(maxsize=2**17)
def other_names(name: str, tied: bool) -> tuple[str, ...]:
    """As `save_pretrained` writes a tensor: by default, and under its module's name."""
    if name in ("embed.weight", "head.weight"):
        own, other = (_HEAD, _EMBEDDING) if name in _HEAD else (_EMBEDDING, _HEAD)
        return own + other * tied
    module = name = name.replace("hc_head_", "hc_head.hc_")
    for published, renamed in _MODULES.items():
        module = module.replace(published, renamed)
    return name.replace("attn.kv_norm", "attn.norm"), module
