"""DeepSeek V3.2: sparse latent attention, then a dense MLP in the first layers, or experts."""

from dataclasses import replace

from zoo_core.ops import Decoder, GatedMlp, Layer
from zoo_core.plugin import Spec, Stored, matrix, scale
from zoo_deepseek_v3_2.attention import SparseLatentAttention
from zoo_deepseek_v3_2.config import DeepseekV32Config
from zoo_deepseek_v3_2.moe import MixtureOfExperts


class DeepseekV32(Decoder):
    def layout(self) -> dict[str, Stored]:
        """The published files also hold the MTP layer, numbered after the last."""
        config, number = self.config, len(self.layers)
        assert isinstance(config, DeepseekV32Config)
        width, prefix = config.hidden_size, f"model.layers.{number}"
        extra = {
            f"{prefix}.embed_tokens.weight": matrix(config.vocab_size, width),
            f"{prefix}.enorm.weight": scale(width),
            f"{prefix}.hnorm.weight": scale(width),
            f"{prefix}.eh_proj.weight": matrix(width, 2 * width),
            f"{prefix}.shared_head.norm.weight": scale(width),
            f"{prefix}.shared_head.head.weight": matrix(config.vocab_size, width),
            **self.layer_layout(_moe_layer(config, self), number),
        }
        mtp = extra if config.num_nextn_predict_layers else {}
        return super().layout() | {name: replace(s, optional=True) for name, s in mtp.items()}


def _moe_layer(config: DeepseekV32Config, spec: Spec | Decoder) -> Layer:
    attention = SparseLatentAttention(config, spec.dtype)
    return Layer(attention, MixtureOfExperts(config, spec.dtype), kind="moe")


def decoder(spec: Spec) -> Decoder:
    config = spec.parse(DeepseekV32Config)
    moe = _moe_layer(config, spec)
    mlp = GatedMlp(config.hidden_size, config.intermediate_size, spec.dtype)
    dense = replace(moe, mlp=mlp, kind="dense")
    layers = [dense if config.is_dense(n) else moe for n in range(config.num_hidden_layers)]
    return DeepseekV32(config, spec.dtype, layers)
