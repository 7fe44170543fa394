"""Qwen3.5: gated delta nets, with gated full attention in every few layers, and a SwiGLU MLP."""

from dataclasses import dataclass, replace

from zoo_core.ops import Decoder, GatedMlp, Layer
from zoo_core.plugin import Checkpoint, Part, Spec, Stored, Tensors, skipped
from zoo_qwen3_5.attention import GatedAttention
from zoo_qwen3_5.config import Qwen35Config
from zoo_qwen3_5.delta_net import GatedDeltaNet

# Every norm but the delta net's own stores its weight less 1.
_OFFSET_NORMS = {"norm", "attention_norm", "mlp_norm", "head_norms"}


@dataclass(frozen=True)
class Qwen35(Decoder):
    def layout(self) -> dict[str, Stored]:
        layout = {}
        for name, stored in super().layout().items():
            offset = name.endswith("norm.weight") and "linear_attn" not in name
            multimodal = name.replace("model.", "model.language_model.", 1)
            layout[name] = replace(stored, mean=stored.mean - offset, aliases=(multimodal,))
        return layout | skipped("model.visual.", "mtp.")

    def weights(self, checkpoint: Checkpoint, part: Part) -> Tensors:
        weights = super().weights(checkpoint, part)
        return weights | {name: 1 + weights[name] for name in _OFFSET_NORMS & weights.keys()}


def decoder(spec: Spec) -> Decoder:
    config = spec.parse(Qwen35Config)
    mlp = GatedMlp(config.hidden_size, config.intermediate_size, spec)
    full = Layer(GatedAttention(config, spec, head_norm=True), mlp, "full attention")
    linear = Layer(GatedDeltaNet(config, spec), mlp, "delta net", "linear_attn")
    layers = [full if config.is_full(n) else linear for n in range(config.num_hidden_layers)]
    return Qwen35(config, spec, layers)
