"""A model's two ends. Their stored names are full ones, and they run on the first rank alone."""

from dataclasses import replace

from torch import Tensor

from zoo_core.layers.declarations import weight
from zoo_core.layers.module import InlineModule, Module
from zoo_core.layers.norm import RMSNorm
from zoo_core.ops.linear import linear
from zoo_core.ops.vocabulary import embedding
from zoo_core.plugin import DecoderConfig, Spec, matrix


class Embedding(InlineModule):
    """The step's tokens -> their rows of the table `name`, times `scale`, in FP32.

    `positions` names a table of learned positions to add. A residual of several streams starts
    with that many `copies` side by side. `fallback` is a table to use if `name` is not stored.
    """

    def __init__(
        self,
        config: DecoderConfig,
        spec: Spec,
        name: str = "model.embed_tokens",
        *,
        scale: float = 1.0,
        positions: str | None = None,
        copies: int = 1,
        fallback: str | None = None,
    ) -> None:
        vocabulary, width, dtype = config.vocab_size, config.hidden_size, spec.dtype
        # As in transformers, a tied table may be stored as the head alone.
        heads = ("lm_head.weight",) if config.tie_word_embeddings and not fallback else ()
        table = replace(matrix(vocabulary, width), aliases=heads, optional=bool(fallback))
        self.table = weight(
            {f"{name}.weight": table}, dtype, fallback=fallback and f"{fallback}.weight"
        )
        self.positions, limit = None, None
        if positions:
            limit = config.max_position_embeddings
            self.positions = weight({f"{positions}.weight": matrix(limit, width)}, dtype)
        self.embedding = embedding(vocabulary, width, dtype, copies, scale=scale, positions=limit)

    def forward(self) -> Tensor:
        learned = () if self.positions is None else (self.step.positions, self.positions)
        return self.embedding(self.step.token_ids, self.table, *learned)


class Head(InlineModule):
    """The final norm, and then the LM head `name`: the stream -> logits in FP32.

    The default `norm` is an RMSNorm stored as `model.norm`. If the config ties the head and the
    checkpoint has none, it is the table `tied_to`. A stored head wins, as in transformers.
    With `softcap`, a logit x becomes softcap * tanh(x / softcap).
    """

    def __init__(
        self,
        config: DecoderConfig,
        spec: Spec,
        norm: Module | None = None,
        name: str = "lm_head",
        *,
        tied_to: str = "model.embed_tokens",
        softcap: float | None = None,
    ) -> None:
        vocabulary, width = config.vocab_size, config.hidden_size
        self.norm = norm or RMSNorm(width, config.rms_norm_eps, spec).stored_as("model.norm")
        stored = replace(matrix(vocabulary, width), optional=config.tie_word_embeddings)
        self.weight = weight({f"{name}.weight": stored}, spec.dtype, fallback=f"{tied_to}.weight")
        self.lm_head = linear(width, vocabulary, spec.dtype, softcap=softcap)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.lm_head(self.norm(hidden), self.weight)
