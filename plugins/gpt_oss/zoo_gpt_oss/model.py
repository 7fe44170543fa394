"""gpt-oss: attention with sinks, in a sliding window in every other layer, and then experts."""

from torch import Tensor

from zoo_core import layers
from zoo_core.ops.activations import GatedActivation, sigmoid
from zoo_core.ops.routing import Routing
from zoo_core.plugin import Spec
from zoo_gpt_oss.config import GptOssConfig
from zoo_gpt_oss.mxfp4 import MXFP4Experts


class MixtureOfExperts(layers.Module):
    def __init__(self, c: GptOssConfig, spec: Spec) -> None:
        counts, alpha = (c.num_local_experts, c.num_experts_per_tok), c.swiglu_alpha
        storage = MXFP4Experts if c.quant_method == "mxfp4" else layers.FusedExperts
        self.router = layers.Router(c.hidden_size, Routing(*counts), spec, bias=True)
        self.experts = layers.RoutedExperts(
            c.hidden_size,
            c.intermediate_size,
            *counts,
            spec,
            bias=True,
            residual=True,
            limit=c.swiglu_limit,
            activation=GatedActivation(
                emit=lambda gate, up: gate * sigmoid(gate * alpha) * (up + 1.0),
                naive=lambda gate, up: gate * (gate * alpha).sigmoid() * (up + 1),
            ),
            fused=storage(transposed=True, interleaved=True),
        )

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        return self.experts(x, residual, *self.router(x))


def decoder(spec: Spec) -> layers.Decoder:
    c = spec.parse(GptOssConfig)
    norm, mlp = layers.RMSNorm(c.hidden_size, c.rms_norm_eps, spec), MixtureOfExperts(c, spec)

    def layer(kind: str, window: int | None) -> layers.Layer:
        sizes, bias = (c.hidden_size, layers.Heads.of(c), spec, c.rope), c.attention_bias
        attention = layers.Attention(*sizes, bias=bias, output_bias=bias, sinks=True, window=window)
        return layers.PreNormLayer(norm, attention, mlp, kind)

    sliding, full = layer("moe/window", c.sliding_window), layer("moe", None)
    count = c.num_hidden_layers
    return layers.Decoder(c, spec, [sliding if c.slides(n) else full for n in range(count)])
