"""The reference of a decoder whose layers are an attention and an MLP, each after a norm."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from zoo_core.errors import ZooError
from zoo_core.host import progress
from zoo_core.reference import conditions
from zoo_core.reference.activations import OnDemand, Reference, StageReference
from zoo_core.reference.selections import SelectionLog
from zoo_core.reference.spill import Spill
from zoo_core.reference.streaming import decoder_layers

# Where a layer has both, the second is a sandwich norm, which never sees the stream.
_USUAL_MIDWAYS = ("pre_feedforward_layernorm", "post_attention_layernorm")


def pre_norm_reference(
    model: Any,
    sequences: Sequence[Sequence[int]],
    selections: SelectionLog | None = None,
    *,
    inputs: Tensor | None = None,
    mixer: str | None = None,
    midway: str | None = None,
) -> Reference:
    """Run each sequence alone and uncached, and record the stream between the stages.

    `midway` names the layer's module that first sees the stream after attention, if that is not
    the MLP's norm under its usual name. Where the residual is more than a sum, name that module as
    `mixer` instead, and what each stage adds is recorded too. `inputs` replaces the embedding's
    rows, as for an MTP layer.
    """
    run, layers, log = conditions.current(), decoder_layers(model), selections or SelectionLog()
    recorder = _Recorder(run.feed, inputs)
    layers[0].register_forward_pre_hook(lambda _, args: recorder.embedded(args[0]))
    for number, layer in enumerate(layers):
        names = [name] if (name := mixer or midway) else _USUAL_MIDWAYS
        recorder.watch(number, layer, _first_module(layer, names), branches=bool(mixer))
    layers[-1].register_forward_hook(lambda _, args, y: recorder.feed(None, "head", y))
    logits = []
    rounded = torch.autocast("cpu", torch.bfloat16, enabled=run.dtype == torch.bfloat16)
    with torch.no_grad(), rounded:
        for number, tokens in enumerate(sequences, start=1):
            progress.status(f"Running transformers: sequence {number} of {len(sequences)}")
            recorder.rows = slice(recorder.rows.stop, recorder.rows.stop + len(tokens))
            logits.append(model(torch.tensor([tokens]), use_cache=False).logits[0].float())
    run.honoured = True

    def stages(number: int) -> dict[str, StageReference]:
        return {
            stage: StageReference(
                output=recorder.seen.read((number, stage, "output")),
                added=recorder.optional((number, stage, "added")),
                input=recorder.optional((number, stage, "input")),
                selections=log.of(number, stage),
                received=log.received_by(number, stage),
            )
            for stage in ("attention", "mlp")
        }

    return Reference(
        embedding=recorder.seen.read("embedding"),
        layers=OnDemand(len(layers), stages),
        logits=torch.cat(logits),
        head_input=recorder.optional((None, "head", "input")),
    )


def _first_module(layer: Any, names: Sequence[str]) -> Any:
    for name in names:
        if hasattr(layer, name):
            return getattr(layer, name)
    raise ZooError(
        f"{type(layer).__name__} has no module {names[-1]}. Give pre_norm_reference, as midway, "
        f"the one that first sees the stream after attention: {', '.join(layer._modules)}"
    )


def _stream(batch: Tensor | tuple[Tensor, ...]) -> Tensor:
    return (batch[0] if isinstance(batch, tuple) else batch)[0]


class _Recorder:
    """Streams are replaced in place, because a layer keeps the same tensor as its residual."""

    def __init__(self, feed: conditions.Feed | None, inputs: Tensor | None) -> None:
        self.seen = Spill()
        self.rows = slice(0, 0)
        self._feed, self._inputs = feed, inputs

    def optional(self, key: object) -> Tensor | None:
        return self.seen.read(key) if key in self.seen else None

    def _keep(self, key: object, batch: Tensor | tuple[Tensor, ...]) -> None:
        self.seen.append(key, _stream(batch).flatten(1).float())

    def embedded(self, batch: Tensor) -> None:
        if self._inputs is not None:
            batch.copy_(self._inputs[self.rows].view_as(batch))
        self._keep("embedding", batch)

    def feed(self, layer: int | None, stage: str, batch: Tensor | tuple[Tensor, ...]) -> None:
        if self._feed:
            place = conditions.Place(self._inputs is not None, layer, stage, self.rows)
            stream = _stream(batch)
            stream.copy_(self._feed(place, stream.flatten(1)).view_as(stream))
            self._keep((layer, stage, "input"), batch)

    def watch(self, number: int, layer: Any, midway: Any, *, branches: bool) -> None:
        def between(_: object, args: tuple[Tensor, ...]) -> None:
            self._keep((number, "attention", "output"), args)
            self.feed(number, "mlp", args)

        def keep(stage: str, what: str) -> Any:
            return lambda _, args, output: self._keep((number, stage, what), output)

        layer.register_forward_pre_hook(lambda _, args: self.feed(number, "attention", args))
        midway.register_forward_pre_hook(between)
        layer.register_forward_hook(keep("mlp", "output"))
        if branches:
            layer.self_attn.register_forward_hook(keep("attention", "added"))
            layer.mlp.register_forward_hook(keep("mlp", "added"))
