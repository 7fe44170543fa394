"""A real launch of each op, from a thin twin of each plugin's model on `emu`."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from zoo_ascend.graph.call import Call
from zoo_ascend.platforms import Emu, Platform
from zoo_core.discovery.registry import Registry
from zoo_core.errors import ZooError
from zoo_core.host.cache import scratch_dir
from zoo_core.plugin.config import flattened
from zoo_runner.checkpoint.synthetic import write_synthetic
from zoo_runner.engine.exercise import exercise
from zoo_runner.execution.build import Build
from zoo_runner.execution.launcher import Observer
from zoo_runner.execution.network import Network
from zoo_runner.execution.source import Source, resolve
from zoo_runner.validation.cases.plan import PRECISION
from zoo_runner.validation.cases.setup import twin_network
from zoo_runner.validation.cases.twin import thresholds

_THRESHOLD = 128
_LENGTHS = (_THRESHOLD + 3, 3)  # past a page's edge too


def one_model_a_plugin() -> list[str]:
    """Those with the most named models come first."""
    names: dict[str, list[str]] = {}
    for plugin, model in Registry().models():
        names.setdefault(plugin.distribution, []).append(model.name)
    return [own[0] for own in sorted(names.values(), key=len, reverse=True)]


def copied(call: Call, platform: Platform) -> Call:
    """Arguments that share their memory still do, since a cache is often passed twice."""
    copies: dict[object, Tensor] = {}

    def copy(tensor: Tensor) -> Tensor:
        key = tensor.data_ptr(), tensor.numel(), tensor.dtype
        if key not in copies:
            copies[key] = platform.place(tensor.clone())
        return copies[key].view(tensor.shape)

    return replace(call, tensors=[copy(tensor) for tensor in call.tensors])


class _Poisoning(Emu):
    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return self.blank(shape, dtype)


class _First(Observer):
    def __init__(self) -> None:
        self.calls: dict[str, Call] = {}

    def launching(self, name: str, call: Call) -> None:
        if (name := _name_of(call)) not in self.calls and _has_an_effect(call):
            self.calls[name] = copied(call, Emu())


def _name_of(call: Call) -> str:
    op = call.kernel.op
    package = op.emit.__module__.partition(".")[0] + "." if op else ""
    int8 = any(tensor.dtype == torch.int8 for tensor in call.tensors)
    return f"{package}{call.signature.name}{' with INT8' if int8 else ''}"


def _has_an_effect(call: Call) -> bool:
    Emu().run(after := copied(call, Emu()))
    pairs = zip(call.tensors, after.tensors, strict=True)
    return any(((old != new) & (new == new)).any() for old, new in pairs)


def first_launches(model: str) -> Iterator[tuple[str, Call]]:
    source, first = resolve(model), _First()
    # Lower thresholds let a short prompt reach the ops that long ones need.
    lower = {key: min(value, _THRESHOLD) for key, value in thresholds(source.config).items()}
    for network in _twins(replace(source, config={**flattened(source.config), **lower})):
        with scratch_dir() as folder, network.launch.observed_by(first):
            config = network.spec.config
            write_synthetic(folder, config, network.layout, 0, network.config.fp8_block)
            exercise(network, folder, _LENGTHS)
    yield from first.calls.items()


def _twins(source: Source) -> Iterator[Network]:
    def twin(build: Build) -> Network:
        model = Network(source.plugin, source.config, build, _Poisoning())
        return twin_network(source, model, PRECISION)

    network = None
    with suppress(ZooError):  # not every model has an MTP layer
        network = twin(Build(speculative="mtp"))
    yield network or twin(Build())
    if "w8a8" in source.plugin.family.supports:
        yield twin(Build(quantization="w8a8"))
