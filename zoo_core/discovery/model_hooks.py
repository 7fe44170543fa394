"""Answer the hooks from one object, such as a `zoo_core.layers.Decoder`."""

from __future__ import annotations

import inspect
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Protocol

from zoo_core.hookspecs import hookimpl

if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence
    from pathlib import Path

    from zoo_core.discovery.catalog import Family
    from zoo_core.plugin import Checkpoint, Kernel, Launcher, Layout, Part, Runner, Spec, Tensors


class _Model(Protocol):
    def layout(self) -> Layout: ...

    def kernels(self) -> Mapping[str, Kernel]: ...

    def weights(self, checkpoint: Checkpoint, part: Part) -> Tensors: ...

    def runner(self, launch: Launcher) -> Runner: ...


class ModelHooks:
    """Answers the four hooks about the model, for a plugin that writes the other two itself.

    `builder` is "module:function", from a `Spec` to a `Decoder`. It is imported only on use.
    """

    def __init__(self, builder: str) -> None:
        self._builder = builder

    def _model(self, spec: Spec) -> _Model:
        model: _Model = spec.built(resolve_name(self._builder))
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


class FamilyHooks(ModelHooks):
    """Answers every hook. A plugin's module needs only `hooks = FamilyHooks(...)`.

    `model` names a function from a `Spec` to a `Decoder`, as "module:function". `reference` names
    one that takes any of the arguments of the hook `reference_forward`. They are imported only on
    use, so that listing models loads neither torch nor pypto.
    """

    def __init__(self, family: Family, *, model: str, reference: str) -> None:
        super().__init__(model)
        self._family, self.reference = family, reference

    @hookimpl
    def list_models(self) -> Family:
        return self._family

    @hookimpl
    def reference_forward(
        self,
        folder: Path,
        sequences: Sequence[Sequence[int]],
        layers: int,
        next_tokens: Sequence[Sequence[int]] | None,
        int8: bool,
    ) -> Any:
        reference = resolve_name(self.reference)
        given = {
            "folder": folder,
            "sequences": sequences,
            "layers": layers,
            "next_tokens": next_tokens,
            "int8": int8,
        }
        wanted = inspect.signature(reference).parameters
        return reference(**{name: value for name, value in given.items() if name in wanted})
