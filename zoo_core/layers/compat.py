"""The first release's blocks, as adapters over today's modules, so that its plugins keep working.

They are imported from `zoo_core.ops`. New code uses `zoo_core.layers` instead.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from zoo_core import layers
from zoo_core.layers import Heads, Module
from zoo_core.layers.mlp import MLP_NAMES
from zoo_core.layers.module import KernelNames
from zoo_core.ops.linear import linear
from zoo_core.ops.norm import rms_norm
from zoo_core.ops.vocabulary import embedding, greedy_pick
from zoo_core.plugin import (
    Cache,
    Checkpoint,
    DecoderConfig,
    GroupedQueryConfig,
    Kernel,
    Launcher,
    Part,
    Runner,
    Spec,
    Stage,
    Step,
    Storage,
    Stored,
    Tensors,
    scale,
)


def linear_residual(inputs: int, outputs: int, dtype: torch.dtype) -> Kernel:
    return linear(inputs, outputs, dtype, residual=True)


def end_kernels(vocabulary: int, width: int, eps: float, dtype: torch.dtype) -> dict[str, Kernel]:
    return {
        "embedding": embedding(vocabulary, width, dtype),
        "norm": rms_norm(width, eps, dtype),
        "lm_head": linear(width, vocabulary, dtype),
        "greedy_pick": greedy_pick(vocabulary),
    }


def selection_kernels(
    heads: int, dim: int, count: int, dtype: torch.dtype, tokens_per_key: int = 1
) -> dict[str, Kernel]:
    return layers.TopKeys(heads, dim, count, dtype, tokens_per_key).kernels()


def select_keys(
    launch: Launcher,
    queries: Tensor,
    head_weights: Tensor,
    key_cache: Tensor,
    step: Step,
    count: int,
    tokens_per_key: int = 1,
) -> Any:
    _, heads, dim = queries.shape
    module = layers.TopKeys(heads, dim, count, queries.dtype, tokens_per_key)
    return module.bind(launch, {}, {}, step)(queries, head_weights, key_cache)


class _Named(Module):
    """A module whose weights and kernels have names that start with `name`."""

    def __init__(self, name: str, module: Module) -> None:
        self._name = name
        setattr(self, name, module.stored_as(""))

    def forward(self, *tensors: Tensor) -> Any:
        return getattr(self, self._name)(*tensors)


class _Overlay:
    """An object with some attributes replaced."""

    def __init__(self, base: object, **replaced: object) -> None:
        self._base = base
        vars(self).update(replaced)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._base, name)


class _Adapter:
    _module: Module

    def layout(self, prefix: str) -> dict[str, Stored]:
        return self._module.layout(prefix)

    def weights(self, checkpoint: Checkpoint, prefix: str) -> Tensors:
        return self._module.weights(checkpoint, prefix)

    def kernels(self) -> dict[str, Kernel]:
        return self._module.kernels()

    def caches(self) -> dict[str, Cache]:
        return self._module.caches()


@dataclass(frozen=True)
class Projection:
    name: str
    inputs: int
    outputs: int
    spec: Spec
    split: Literal["inputs", "outputs"] | None = None
    residual: bool = False

    @cached_property
    def _module(self) -> Module:
        kinds: dict[str | None, Any] = {
            None: layers.Linear,
            "outputs": layers.ColumnParallelLinear,
            "inputs": partial(layers.RowParallelLinear, reduce=False),
        }
        sizes = self.inputs, self.outputs
        return _Named(self.name, kinds[self.split](*sizes, self.spec, residual=self.residual))

    def weights(self, matrix: Tensor) -> Tensors:
        given: Any = _Overlay(None, read=lambda name, dtype: matrix)
        return self._module.weights(given)

    def kernels(self) -> dict[str, Kernel]:
        return self._module.kernels()

    def __call__(self, launch: Launcher, x: Tensor, weights: Tensors, *residual: Tensor) -> Any:
        return self._module.bind(launch, weights, {})(x, *residual)


@dataclass(frozen=True)
class GatedMlp(_Adapter):
    width: int
    inner: int
    spec: Spec
    name: str = "mlp"
    limit: float | None = None
    stored_as: tuple[str, str, str] = MLP_NAMES
    storage: Storage = "fp8"
    residual: bool = True

    @property
    def _options(self) -> dict[str, Any]:
        return dict(limit=self.limit, names=self.stored_as, storage=self.storage, reduce=False)  # noqa: C408

    @cached_property
    def _module(self) -> Module:  # type: ignore[override]
        sizes = self.width, self.inner, self.spec
        return _Named(self.name, layers.GatedMLP(*sizes, residual=self.residual, **self._options))

    def __call__(
        self,
        launch: Launcher,
        x: Tensor,
        residual: Tensor,
        weights: Tensors,
        caches: Tensors,
        step: Step,
    ) -> Any:
        return self.branch(launch, x, weights, residual)

    def branch(self, launch: Launcher, x: Tensor, weights: Tensors, *residual: Tensor) -> Any:
        return self._module.bind(launch, weights, {})(x, *residual)


@dataclass(frozen=True)
class RoutedExperts(_Adapter):
    mlp: GatedMlp
    count: int
    chosen: int

    @cached_property
    def _module(self) -> Module:  # type: ignore[override]
        sizes = self.mlp.width, self.mlp.inner, self.count, self.chosen
        return _Named("experts", layers.RoutedExperts(*sizes, self.mlp.spec, **self.mlp._options))

    def __call__(
        self,
        launch: Launcher,
        x: Tensor,
        base: Tensor,
        picks: Tensor,
        shares: Tensor,
        weights: Tensors,
    ) -> Any:
        return self._module.bind(launch, weights, {})(x, base, picks, shares)


@dataclass(frozen=True)
class GroupedQueryAttention(_Adapter):
    """Subclasses rely on `_heads`, `_query_rows`, `_gated` and the weight "head_norms"."""

    config: GroupedQueryConfig
    spec: Spec
    head_norm: bool = False

    @property
    def _heads(self) -> tuple[int, int, int]:
        own = Heads.of(self.config).shard(self.spec)
        return own.query, own.kv, own.dim

    @cached_property
    def _module(self) -> Any:  # type: ignore[override]
        c, eps = self.config, self.config.rms_norm_eps if self.head_norm else None
        module = layers.Attention(c.hidden_size, Heads.of(c), self.spec, c.rope, norm_eps=eps)
        module.o_proj.reduce = False
        return module

    def weights(self, checkpoint: Checkpoint, prefix: str) -> Tensors:
        def read(name: str, dtype: torch.dtype) -> Tensor:
            queries = name == f"{prefix}.q_proj.weight"
            return self._query_rows(checkpoint, prefix) if queries else checkpoint.read(name, dtype)

        given: Any = _Overlay(checkpoint, read=read)
        weights = super().weights(given, prefix)
        return {name.removeprefix("rope."): tensor for name, tensor in weights.items()}

    def _query_rows(self, checkpoint: Checkpoint, prefix: str) -> Tensor:
        return checkpoint.read(f"{prefix}.q_proj.weight", self.spec.projection_dtype)

    def __call__(
        self,
        launch: Launcher,
        x: Tensor,
        residual: Tensor,
        weights: Tensors,
        caches: Tensors,
        step: Step,
    ) -> Any:
        norms = {"rope.head_norms": weights.get("head_norms")}
        bound = self._module.bind(launch, weights | norms, caches, step)
        qkv = bound.qkv_proj(x)
        heads = bound.attention(*bound.rope(qkv), qkv)
        return bound.o_proj(self._gated(launch, heads, x, weights), residual)

    def _gated(self, launch: Launcher, heads: Tensor, x: Tensor, weights: Tensors) -> Tensor:
        return heads


class Block(Protocol):
    """A layer's attention or MLP. A call returns this rank's part of residual + block(x)."""

    def layout(self, prefix: str) -> Mapping[str, Stored]: ...

    def weights(self, checkpoint: Checkpoint, prefix: str) -> Tensors: ...

    def kernels(self) -> Mapping[str, Kernel]: ...

    def caches(self) -> Mapping[str, Cache]: ...

    def __call__(
        self,
        launch: Launcher,
        x: Tensor,
        residual: Tensor,
        weights: Tensors,
        caches: Tensors,
        step: Step,
    ) -> Tensor: ...


@dataclass(frozen=True)
class Layer:
    attention: Block
    mlp: Block
    kind: str = "decoder"
    attention_name: str = "self_attn"

    def parts(self, number: int) -> list[tuple[str, str, str, Block]]:
        """Each stage's name, stored norm, stored prefix and block."""
        prefix = f"model.layers.{number}"
        attention = f"{prefix}.input_layernorm.weight", f"{prefix}.{self.attention_name}"
        mlp = f"{prefix}.post_attention_layernorm.weight", f"{prefix}.mlp"
        return [("attention", *attention, self.attention), ("mlp", *mlp, self.mlp)]


def _added(stage: str, held: Mapping[str, Any], more: Mapping[str, Any]) -> dict[str, Any]:
    """A name that the other stage has taken gets this stage's before it."""
    return {**held, **{f"{stage}/{n}" if n in held else n: value for n, value in more.items()}}


def _seen_by(stage: str, held: Tensors) -> Tensors:
    return held | {n.partition("/")[2]: v for n, v in held.items() if n.startswith(f"{stage}/")}


@dataclass(frozen=True)
class Decoder:
    config: DecoderConfig
    spec: Spec
    layers: list[Layer]

    def _ends(self) -> Sequence[Module]:
        return layers.Embedding(self.config, self.spec), layers.Head(self.config, self.spec)

    def layout(self) -> dict[str, Stored]:
        layout = {name: s for end in self._ends() for name, s in end.layout().items()}
        for number, layer in enumerate(self.layers[: self.config.num_hidden_layers]):
            layout |= self.layer_layout(layer, number)
        return layout

    def layer_layout(self, layer: Layer, number: int) -> dict[str, Stored]:
        layout: dict[str, Stored] = {}
        for _, norm, prefix, block in layer.parts(number):
            layout |= {norm: scale(self.config.hidden_size), **block.layout(prefix)}
        return layout

    def weights(self, checkpoint: Checkpoint, part: Part) -> Tensors:
        if part == "embedding":
            return self._ends()[0].weights(checkpoint)
        if not isinstance(part, int):
            head = self._ends()[1].weights(checkpoint)
            return {"norm": head["norm.weight"], "lm_head": head["weight"]}
        parts = self.layers[part].parts(part)
        weights = {f"{s}_norm": checkpoint.read(n, torch.float32)[None] for s, n, _, _ in parts}
        for stage, _, prefix, block in parts:
            weights = _added(stage, weights, block.weights(checkpoint, prefix))
        return weights

    @cached_property
    def _named(self) -> tuple[KernelNames, list[Block], list[dict[str, str]]]:
        """The kernels, the distinct blocks, and the model's name for each kernel of each block."""
        c, blocks = self.config, []
        names = KernelNames(
            end_kernels(c.vocab_size, c.hidden_size, c.rms_norm_eps, self.spec.dtype)
        )
        for block in (block for layer in self.layers for block in (layer.attention, layer.mlp)):
            if block not in blocks:
                blocks.append(block)
        renamed = [{n: names.name_of(n, k) for n, k in b.kernels().items()} for b in blocks]
        return names, blocks, renamed

    def kernels(self) -> dict[str, Kernel]:
        return dict(self._named[0])

    def runner(self, launch: Launcher) -> Runner:
        return DecoderRunner(self, launch)


class _Renaming(_Overlay):
    def __call__(self, name: str, *tensors: Tensor, **options: object) -> Any:
        return self._base(self.names.get(name, name), *tensors, **options)  # type: ignore[operator]


class DecoderRunner(Runner):
    def __init__(self, decoder: Decoder, launch: Launcher) -> None:
        super().__init__(decoder.config, launch)
        self._decoder = decoder

    def stages(self, layer: int) -> dict[str, Stage]:
        parts = self._decoder.layers[layer].parts(layer)
        return {name: partial(self._run, name, block) for name, _, _, block in parts}

    def _run(
        self,
        stage: str,
        block: Block,
        hidden: Tensor,
        weights: Tensors,
        caches: Tensors,
        step: Step,
    ) -> Tensor:
        ranks, (_, blocks, renamed) = self._decoder.spec.ranks, self._decoder._named
        launch = _Renaming(self.launch, names=renamed[blocks.index(block)])
        normed = self.launch("norm", hidden, weights[f"{stage}_norm"])
        own = _seen_by(stage, weights), _seen_by(stage, caches)
        return ranks.all_reduce(block(launch, normed, ranks.on_first(hidden), *own, step))

    def caches(self, layer: int) -> dict[str, Cache]:
        own = self._decoder.layers[layer]
        return _added("mlp", own.attention.caches(), own.mlp.caches())

    def layer_kind(self, layer: int) -> str:
        return self._decoder.layers[layer].kind
