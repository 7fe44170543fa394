"""DeepSeek V3.2: sparse latent attention, then a dense MLP in the first layers, or experts."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from zoo_core.ops import Decoder, DecoderRunner, GatedMlp, Layer
from zoo_core.ops.linear import linear, linear_residual
from zoo_core.ops.norm import rms_norm
from zoo_core.plugin import (
    Checkpoint,
    Kernel,
    Launcher,
    Part,
    Runner,
    Spec,
    Step,
    Stored,
    Tensors,
    matrix,
    scale,
)
from zoo_deepseek_v3_2.attention import SparseLatentAttention
from zoo_deepseek_v3_2.config import DeepseekV32Config
from zoo_deepseek_v3_2.moe import MixtureOfExperts


@dataclass(frozen=True)
class WithMtp(Decoder):
    """The last of `layers` is the MTP layer. It is accounted for even when it does not run."""

    @property
    def _prefix(self) -> str:
        return f"model.layers.{self.config.num_hidden_layers}"

    def layout(self) -> dict[str, Stored]:
        width, vocabulary = self.config.hidden_size, self.config.vocab_size
        own = {
            "embed_tokens": matrix(vocabulary, width),
            "enorm": scale(width),
            "hnorm": scale(width),
            "eh_proj": matrix(width, 2 * width),
            "shared_head.norm": scale(width),
            "shared_head.head": matrix(vocabulary, width),
        }
        mtp = {f"{self._prefix}.{name}.weight": stored for name, stored in own.items()}
        mtp |= self.layer_layout(self.layers[-1], self.config.num_hidden_layers)
        optional = not self.spec.drafting
        return super().layout() | {name: replace(s, optional=optional) for name, s in mtp.items()}

    def weights(self, checkpoint: Checkpoint, part: Part) -> Tensors:
        def read(name: str) -> Tensor:
            return checkpoint.read(f"{self._prefix}.{name}.weight", self.spec.dtype)

        def norm(name: str) -> Tensor:
            return checkpoint.read(f"{name}.weight", torch.float32)[None]

        if part == "draft_head":
            return {
                "norm": norm(f"{self._prefix}.shared_head.norm"),
                "lm_head": read("shared_head.head"),
            }
        if part == "draft":
            token_proj, hidden_proj = read("eh_proj").chunk(2, dim=1)
            return {
                "table": read("embed_tokens"),
                "token_norm": norm(f"{self._prefix}.enorm"),
                "token_proj": token_proj,
                "final_norm": norm("model.norm"),
                "hidden_norm": norm(f"{self._prefix}.hnorm"),
                "hidden_proj": hidden_proj,
            }
        return super().weights(checkpoint, part)

    def kernels(self) -> dict[str, Kernel]:
        width, dtype = self.config.hidden_size, self.spec.dtype
        if not self.spec.drafting:
            return Decoder(self.config, self.spec, self.layers[:-1]).kernels()
        return super().kernels() | {
            "draft_final_norm": rms_norm(width, self.config.rms_norm_eps, torch.float32),
            "draft_token_proj": linear(width, width, dtype),
            "draft_hidden_proj": linear_residual(width, width, dtype),
        }

    def runner(self, launch: Launcher) -> Runner:
        return _DraftingRunner(self, launch)


class _DraftingRunner(DecoderRunner):
    can_draft = True

    def draft_input(self, hidden: Tensor, weights: Tensors, step: Step) -> Tensor:
        """eh_proj of the two halves side by side is the sum of its own two halves' products."""
        launch = self.launch
        token = launch("norm", self.embed(weights, step), weights["token_norm"])
        hidden = launch("draft_final_norm", hidden, weights["final_norm"])
        hidden = launch("norm", hidden, weights["hidden_norm"])
        from_token = launch("draft_token_proj", token, weights["token_proj"])
        joined: Tensor = launch("draft_hidden_proj", hidden, weights["hidden_proj"], from_token)
        return joined


def decoder(spec: Spec) -> Decoder:
    config = spec.parse(DeepseekV32Config)
    attention = SparseLatentAttention(config, spec)
    moe = Layer(attention, MixtureOfExperts(config, spec), "moe")
    dense = Layer(attention, GatedMlp(config.hidden_size, config.intermediate_size, spec), "dense")
    layers = [dense if config.is_dense(n) else moe for n in range(config.num_hidden_layers)]
    if config.num_nextn_predict_layers:
        return WithMtp(config, spec, [*layers, moe])
    return Decoder(config, spec, layers)
