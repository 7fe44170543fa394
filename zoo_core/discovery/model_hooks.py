"""Answer four hooks from one object, such as a `zoo_core.ops.Decoder`."""

from __future__ import annotations

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Protocol

from zoo_core.hookspecs import hookimpl

if TYPE_CHECKING:
    from collections.abc import Mapping

    from zoo_core.plugin import Checkpoint, Kernel, Launcher, Layout, Part, Runner, Spec, Tensors


class _Model(Protocol):
    def layout(self) -> Layout: ...

    def kernels(self) -> Mapping[str, Kernel]: ...

    def weights(self, checkpoint: Checkpoint, part: Part) -> Tensors: ...

    def runner(self, launch: Launcher) -> Runner: ...


class ModelHooks:
    """`builder` is "module:function", from a `Spec` to the object. It is imported only on use."""

    def __init__(self, builder: str) -> None:
        self._builder = builder

    def _model(self, spec: Spec) -> _Model:
        model: _Model = resolve_name(self._builder)(spec)
        return model

    @hookimpl
    def checkpoint_layout(self, spec: Spec) -> Layout:
        return self._model(spec).layout()

    @hookimpl
    def build_kernels(self, spec: Spec) -> Mapping[str, Kernel]:
        return self._model(spec).kernels()

    @hookimpl
    def load_weights(self, spec: Spec, checkpoint: Checkpoint, part: Part) -> Tensors:
        return self._model(spec).weights(checkpoint, part)

    @hookimpl
    def runner_for(self, spec: Spec, launch: Launcher) -> Runner:
        return self._model(spec).runner(launch)
