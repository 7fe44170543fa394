"""The usual input of a multi-token prediction (MTP) layer."""

import torch
from torch import Tensor

from zoo_core.layers.declarations import weight
from zoo_core.layers.module import Module
from zoo_core.layers.norm import RMSNorm, offset_scale
from zoo_core.ops.linear import linear
from zoo_core.ops.norm import rms_norm
from zoo_core.plugin import DecoderConfig, Spec, matrix


class MTPInput(Module):
    """A projection of the next token's embedding and the final hidden state, side by side.

    It is the part "draft" of a `Decoder`'s `mtp`. `enorm`, `hnorm` and `projection` are the full
    stored names of their two norms and of the projection. `offset` is as for `RMSNorm`.
    """

    def __init__(
        self,
        config: DecoderConfig,
        spec: Spec,
        embedding: Module,
        *,
        enorm: str,
        hnorm: str,
        projection: str,
        offset: float = 0.0,
    ) -> None:
        width, eps, dtype = config.hidden_size, config.rms_norm_eps, spec.dtype
        self.embed_tokens, norm = embedding, RMSNorm(width, eps, spec, offset=offset)
        self.enorm, self.hnorm = norm.stored_as(enorm), norm.stored_as(hnorm)
        final = {"model.norm.weight": offset_scale(width, offset)}
        self.final_norm = weight(final, prepare=lambda w: offset + w[None])
        both = {f"{projection}.weight": matrix(width, 2 * width)}
        self.eh_proj = weight(both, dtype, lambda whole: whole.chunk(2, dim=1))
        self.draft_final_norm = rms_norm(width, eps, torch.float32)
        self.draft_token_proj = linear(width, width, dtype)
        self.draft_hidden_proj = linear(width, width, dtype, residual=True)

    def forward(self, hidden: Tensor) -> Tensor:
        token = self.enorm(self.embed_tokens())
        hidden = self.hnorm(self.draft_final_norm(hidden, self.final_norm))
        from_token = self.draft_token_proj(token, self.eh_proj[0])
        return self.draft_hidden_proj(hidden, self.eh_proj[1], from_token)
