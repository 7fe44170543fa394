"""A whole model: an embedding, layers and a head, with an MTP layer if it has one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from torch import Tensor

from zoo_core.layers.module import KernelNames, Module, merge_layout
from zoo_core.layers.vocabulary import Embedding, Head
from zoo_core.ops.vocabulary import greedy_pick
from zoo_core.plugin import (
    Cache,
    Checkpoint,
    DecoderConfig,
    Kernel,
    Launcher,
    Part,
    QuantConfig,
    Runner,
    Spec,
    Stage,
    Step,
    Stored,
    Tensors,
    skipped,
)

_LAYER_NAMES = ("input_layernorm", "self_attn", "post_attention_layernorm", "mlp")


class Layer(Module):
    """A decoder layer. A subclass declares its modules, and writes `attend` and `feed_forward`.

    Each takes the residual stream [tokens, width] in FP32, and returns it updated.
    """

    kind = "decoder"
    """What reports call this layer. Layers of one kind are compiled and profiled once."""

    def stages(self) -> Mapping[str, Callable[[Tensor], Tensor]]:
        """The steps that are validated alone, in order, under the reference's names for them."""
        return {"attention": self.attend, "mlp": self.feed_forward}

    def attend(self, hidden: Tensor) -> Tensor:
        """The stage "attention"."""
        raise NotImplementedError

    def feed_forward(self, hidden: Tensor) -> Tensor:
        """The stage "mlp"."""
        raise NotImplementedError


class PreNormLayer(Layer):
    """The usual layer: hidden + attention(norm(hidden)), and then the same with the MLP.

    Both are called with the normalised stream and the residual, which they add. `names` are the
    checkpoint's for the first norm, the attention, the second norm and the MLP.
    """

    def __init__(
        self,
        norm: Module,
        attention: Module,
        mlp: Module,
        kind: str = "decoder",
        names: Sequence[str] = _LAYER_NAMES,
    ) -> None:
        self.kind = kind
        modules: list[Callable[..., Tensor]] = [
            module.stored_as(name)
            for module, name in zip((norm, attention, norm, mlp), names, strict=True)
        ]
        self.attention_norm, self.attention, self.mlp_norm, self.mlp = modules

    def attend(self, hidden: Tensor) -> Tensor:
        return self.attention(self.attention_norm(hidden), hidden)

    def feed_forward(self, hidden: Tensor) -> Tensor:
        return self.mlp(self.mlp_norm(hidden), hidden)


@dataclass(frozen=True)
class Decoder:
    """A model, from which the hooks get its layout, kernels, weights and runner."""

    config: DecoderConfig
    spec: Spec
    layers: Sequence[Layer]
    """Each layer in order. One object can stand for all the layers that are alike."""
    embedding: Module | None = None
    """By default, an `Embedding` under transformers' usual name."""
    head: Module | None = None
    """By default, a `Head` under transformers' usual names."""
    prefix: str = "model.layers"
    """What stands before a layer's number in the checkpoint."""
    mtp: Mapping[Part, Module] | None = None
    """The parts of any multi-token prediction, which are loaded only to draft.

    "draft" maps the last layer's output and the step's next tokens to the MTP layer's input. That
    layer has the number after the last layer's, and "draft_head" is a module like `head`.
    """
    alias: Callable[[str], str | Sequence[str]] | None = None
    """Gives another name, or several, that a checkpoint may have for a tensor outside `mtp`."""
    skip: Sequence[str] = ()
    """Prefixes of tensors that a checkpoint may hold, and that are left out with a notice."""

    def _main_parts(self) -> dict[Part, tuple[Module, str]]:
        """Each part's module, and its stored prefix."""
        ends: dict[Part, Module] = {
            "embedding": self.embedding or Embedding(self.config, self.spec),
            "head": self.head or Head(self.config, self.spec),
        }
        layers = {n: (layer, f"{self.prefix}.{n}") for n, layer in enumerate(self.layers)}
        return {**_with_prefixes(ends), **layers}  # type: ignore[dict-item]

    def _declared(self) -> dict[Part, tuple[Module, str]]:
        drafted = self.mtp if self.mtp and self.spec.drafting else {}
        return self._main_parts() | _with_prefixes(drafted)

    def parts(self) -> dict[Part, tuple[Module, str]]:
        return self._quantized(self._declared())

    def _aliases(self, name: str) -> Sequence[str]:
        found = self.alias(name) if self.alias else ()
        return (found,) if isinstance(found, str) else found

    @cached_property
    def _quant_config(self) -> QuantConfig | None:
        return QuantConfig.of(self.spec.config, self._aliases)

    def _quantized(self, parts: dict[Part, tuple[Module, str]]) -> dict[Part, tuple[Module, str]]:
        """As an INT8 checkpoint stores them. Layers that it stores alike stay one object."""
        if not (quant := self._quant_config):
            return parts
        # The ends run in float. And the draft runs the head's kernels, with weights of its own.
        ends = replace(quant, schemes={}, biases=() if self.spec.drafting else quant.biases)
        alike: dict[object, Module] = {}
        quantized = {}
        for part, (module, prefix) in parts.items():
            names = module.layout(prefix)
            own = replace(quant if isinstance(part, int) else ends, declared=names)
            key = module, *[(own.activation_scheme(n), own.has_bias(n)) for n in names]
            if key not in alike:
                alike[key] = module.with_quant_config(own, prefix)
            quantized[part] = alike[key], prefix
        return quantized

    def layout(self) -> dict[str, Stored]:
        layout: dict[str, Stored] = {}
        for module, prefix in self._quantized(self._main_parts()).values():
            merge_layout(layout, module.layout(prefix))
        if self.alias:
            layout = {
                n: replace(s, aliases=(*self._aliases(n), *s.aliases)) for n, s in layout.items()
            }
        for module, prefix in self._quantized(_with_prefixes(self.mtp or {})).values():
            for name, stored in module.layout(prefix).items():
                # They are accounted for even when they do not run.
                optional = stored.optional or not self.spec.drafting
                layout.setdefault(name, replace(stored, optional=optional))
        if quant := self._quant_config:
            matrices = (name for name, stored in layout.items() if len(stored.shape) == 2)
            layout |= {n: replace(layout[n], scheme=s) for n in matrices if (s := quant.scheme(n))}
        return layout | skipped(*self.skip)

    def weights(self, checkpoint: Checkpoint, part: Part) -> Tensors:
        module, prefix = self._quantized({part: self._declared()[part]})[part]
        return module.weights(checkpoint, prefix)

    def kernels(self) -> dict[str, Kernel]:
        names = KernelNames(greedy_pick=greedy_pick(self.config.vocab_size))
        for module in dict.fromkeys(module for module, _ in self.parts().values()):
            module.kernels(names)
        return names

    def runner(self, launch: Launcher) -> Runner:
        return _DecoderRunner(self, launch)


def _with_prefixes(parts: Mapping[Part, Module]) -> dict[Part, tuple[Module, str]]:
    return {part: (module, module.prefix_within("")) for part, module in parts.items()}


class _DecoderRunner(Runner):
    def __init__(self, decoder: Decoder, launch: Launcher) -> None:
        super().__init__(decoder.config, launch)
        self.can_draft = bool(decoder.mtp)
        self._parts: dict[Part, Any] = {part: pair[0] for part, pair in decoder.parts().items()}
        self._names = KernelNames(decoder.kernels())
        # Layers that claim one kind but launch different kernels must not stand for each other.
        variants: dict[str, list[object]] = {}
        self._kinds: dict[Layer, str] = {}
        for layer in dict.fromkeys(m for m in self._parts.values() if isinstance(m, Layer)):
            seen, own = variants.setdefault(layer.kind, []), [*layer.kernels(self._names)]
            if own not in seen:
                seen.append(own)
            number = seen.index(own) + 1
            self._kinds[layer] = f"{layer.kind} {number}" if number > 1 else layer.kind

    def _bound(self, part: Part, weights: Tensors, caches: Tensors, step: Step | None) -> Any:
        return self._parts[part].bind(self.launch, weights, caches, step, self._names)

    def stages(self, layer: int) -> dict[str, Stage]:
        def run(name: str, hidden: Tensor, weights: Tensors, caches: Tensors, step: Step) -> Any:
            with self.launch.stage(name):
                return self._bound(layer, weights, caches, step).stages()[name](hidden)

        return {name: partial(run, name) for name in self._parts[layer].stages()}

    def caches(self, layer: int) -> dict[str, Cache]:
        caches: dict[str, Cache] = self._parts[layer].caches()
        return caches

    def layer_kind(self, layer: int) -> str:
        return self._kinds[self._parts[layer]]

    def embed(self, weights: Tensors, step: Step) -> Any:
        return self._bound("embedding", weights, {}, step)()

    def logits(self, hidden: Tensor, weights: Tensors) -> Any:
        """The draft's head is the same module, with other weights."""
        return self._bound("head", weights, {}, None)(hidden)

    def draft_input(self, hidden: Tensor, weights: Tensors, step: Step) -> Any:
        return self._bound("draft", weights, {}, step)(hidden)
