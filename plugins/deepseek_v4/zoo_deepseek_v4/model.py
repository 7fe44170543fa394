"""DeepSeek V4: what it stores, and how its blocks are joined by hyper-connections."""

from dataclasses import dataclass, replace
from functools import cache, partial

import torch
from torch import Tensor

from zoo_core.ops.linear import linear, linear_residual
from zoo_core.ops.vocabulary import embedding, end_kernels
from zoo_core.plugin import (
    Cache,
    Checkpoint,
    Kernel,
    Launcher,
    Part,
    Runner,
    Spec,
    Stage,
    Step,
    Stored,
    Tensors,
    matrix,
    scale,
)
from zoo_deepseek_v4.attention import WindowedAttention
from zoo_deepseek_v4.config import DeepseekV4Config
from zoo_deepseek_v4.hyper import HyperConnection
from zoo_deepseek_v4.moe import MixtureOfExperts

_MTP = "mtp.0."
# transformers' save_pretrained writes these names, and puts "model." before most others.
_SAVED_AS = {
    "embed.weight": "model.embed_tokens.weight",
    **{f"hc_head_{name}": f"model.hc_head.hc_{name}" for name in ("fn", "base", "scale")},
}


@dataclass(frozen=True)
class Sublayer:
    stored_as: str
    block: WindowedAttention | MixtureOfExperts
    connection: HyperConnection


class DeepseekV4:
    def __init__(self, spec: Spec) -> None:
        self.config, self.spec, self.dtype = spec.parse(DeepseekV4Config), spec, spec.dtype
        self.has_mtp = bool(self.config.num_nextn_predict_layers)
        self.drafting = spec.drafting and self.has_mtp
        self.head = HyperConnection(self.config, "hc_head")
        self.sublayers = cache(self._sublayers)

    def _sublayers(self, layer: int) -> dict[str, Sublayer]:
        c = self.config
        attention = WindowedAttention(c, self.spec, c.attention_of(layer))
        experts = MixtureOfExperts(c, self.spec, c.is_hashed(layer))
        return {
            "attention": Sublayer("attn", attention, HyperConnection(c, "hc_attn")),
            "mlp": Sublayer("ffn", experts, HyperConnection(c, "hc_ffn")),
        }

    def kind(self, layer: int) -> str:
        return "/".join(sublayer.block.name for sublayer in self.sublayers(layer).values())

    def _prefix(self, layer: int) -> str:
        return _MTP if layer == self.config.num_hidden_layers else f"layers.{layer}."

    def layout(self) -> dict[str, Stored]:
        c = self.config
        layout = {
            "embed.weight": matrix(c.vocab_size, c.hidden_size),
            "head.weight": matrix(c.vocab_size, c.hidden_size),
            **self._head_layout(""),
        }
        for layer in range(c.num_hidden_layers):
            layout |= self._layer_layout(layer)
        for name, stored in layout.items():
            alias = _SAVED_AS.get(name, f"model.{name}")
            layout[name] = replace(stored, aliases=stored.aliases or (alias,))
        mtp = self._mtp_layout() if self.has_mtp else {}
        return layout | {
            n: replace(stored, optional=not self.drafting) for n, stored in mtp.items()
        }

    def _head_layout(self, prefix: str) -> dict[str, Stored]:
        return {f"{prefix}norm.weight": scale(self.config.hidden_size), **self.head.layout(prefix)}

    def _layer_layout(self, layer: int) -> dict[str, Stored]:
        layout, prefix = {}, self._prefix(layer)
        for sublayer in self.sublayers(layer).values():
            stem = f"{prefix}{sublayer.stored_as}"
            layout[f"{stem}_norm.weight"] = scale(self.config.hidden_size)
            layout |= sublayer.connection.layout(prefix) | sublayer.block.layout(stem)
        return layout

    def _mtp_layout(self) -> dict[str, Stored]:
        width = self.config.hidden_size
        return {
            **{f"{_MTP}{side}norm.weight": scale(width) for side in "eh"},
            **{f"{_MTP}{side}_proj.weight": matrix(width, width, "fp8_e8m0") for side in "eh"},
            **self._layer_layout(self.config.num_hidden_layers),
            **self._head_layout(_MTP),
        }

    def weights(self, checkpoint: Checkpoint, part: Part) -> Tensors:
        def read(name: str) -> Tensor:
            return checkpoint.read(f"{name}.weight", self.dtype)

        def norm(name: str) -> Tensor:
            return checkpoint.read(f"{name}.weight", torch.float32)[None]

        if part == "embedding":
            return {"table": read("embed")}
        if part == "draft":
            norms = {f"{side}_norm": norm(f"{_MTP}{side}norm") for side in "eh"}
            projections = {f"{side}_proj": read(f"{_MTP}{side}_proj") for side in "eh"}
            return {"table": read("embed"), **norms, **projections}
        if not isinstance(part, int):
            prefix = "" if part == "head" else _MTP
            head = self.head.weights(checkpoint, prefix)
            return {"norm": norm(f"{prefix}norm"), "lm_head": read("head"), **head}
        weights, prefix = {}, self._prefix(part)
        for sublayer in self.sublayers(part).values():
            stem = f"{prefix}{sublayer.stored_as}"
            weights[f"{sublayer.stored_as}_norm"] = norm(f"{stem}_norm")
            weights |= sublayer.connection.weights(checkpoint, prefix)
            weights |= sublayer.block.weights(checkpoint, stem)
        return weights

    def kernels(self) -> dict[str, Kernel]:
        c, dtype, width = self.config, self.dtype, self.config.hidden_size
        kernels = end_kernels(c.vocab_size, width, c.rms_norm_eps, dtype) | self.head.kernels()
        kernels["embedding"] = embedding(c.vocab_size, width, dtype, copies=c.hc_mult)
        one_of_each = {self.kind(n): n for n in range(c.num_hidden_layers + self.drafting)}
        for layer in one_of_each.values():
            for sublayer in self.sublayers(layer).values():
                kernels |= sublayer.connection.kernels() | sublayer.block.kernels()
        if self.drafting:
            kernels["draft_token_proj"] = linear(width, width, dtype)
            kernels["draft_hidden_proj"] = linear_residual(width, width, dtype)
        return kernels

    def runner(self, launch: Launcher) -> Runner:
        return _Runner(self, launch)


class _Runner(Runner):
    def __init__(self, model: DeepseekV4, launch: Launcher) -> None:
        super().__init__(model.config, launch)
        self._model = model
        self.can_draft = model.has_mtp

    def stages(self, layer: int) -> dict[str, Stage]:
        return {name: partial(self._run, s) for name, s in self._model.sublayers(layer).items()}

    def _run(
        self, sublayer: Sublayer, streams: Tensor, weights: Tensors, caches: Tensors, step: Step
    ) -> Tensor:
        launch = self.launch
        x, mixes = sublayer.connection.read(launch, streams, weights)
        x = launch("norm", x, weights[f"{sublayer.stored_as}_norm"])
        branch = self._model.spec.ranks.sum(sublayer.block(launch, x, weights, caches, step))
        launch.added(branch)
        return sublayer.connection.write(launch, branch, streams, mixes)

    def caches(self, layer: int) -> dict[str, Cache]:
        return self._model.sublayers(layer)["attention"].block.caches()

    def layer_kind(self, layer: int) -> str:
        return self._model.kind(layer)

    def logits(self, hidden: Tensor, weights: Tensors) -> Tensor:
        return super().logits(self._model.head.read(self.launch, hidden, weights)[0], weights)

    def draft_input(self, hidden: Tensor, weights: Tensors, step: Step) -> Tensor:
        """Each stream is joined with the next token's embedding by itself, as a row of its own."""
        launch, width = self.launch, self.config.hidden_size
        token = launch("norm", self.embed(weights, step).view(-1, width), weights["e_norm"])
        streams = launch("norm", hidden.view(-1, width), weights["h_norm"])
        from_token = launch("draft_token_proj", token, weights["e_proj"])
        joined: Tensor = launch("draft_hidden_proj", streams, weights["h_proj"], from_token)
        return joined.view_as(hidden)
