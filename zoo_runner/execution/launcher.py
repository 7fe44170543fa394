"""Bind a model's named kernels to a platform."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch._C import DisableTorchFunction

from zoo_ascend.graph.call import Call, Parameter, Signature, signature_of
from zoo_ascend.platform import poison
from zoo_ascend.platforms import Platform
from zoo_core.errors import KernelError, ZooError
from zoo_core.ops.tiles import tile_rows_for
from zoo_core.plugin.kernel import Kernel
from zoo_core.plugin.step import Step
from zoo_runner.execution.recorder import Recorder
from zoo_runner.execution.tiles import Tiles

_Output = tuple[list[int], torch.dtype]
_CALLS_REMEMBERED = 4096


class Observer:
    """Sees what a runner does. Subclasses override what they care about."""

    checks = False
    """Whether to look for what would go wrong on the card. `emu` can look the furthest."""
    fused: bool | None = None
    """Whether a stage is one launch. By default it is on a card, where launches take time."""
    joins_stages = True
    """Whether a layer's fused stages may be one launch."""

    def launching(self, name: str, call: Call) -> None:
        """The kernel is about to run."""

    def selected(self, name: str, indices: Tensor) -> None:
        """The runner made a discrete choice, which the observer may overwrite."""

    def added(self, branch: Tensor) -> None:
        """The runner reported what a stage adds to the residual."""

    def received(self, name: str, handed: Tensor) -> Tensor:
        """The runner takes an earlier layer's result. The observer may give it another."""
        return handed


class BoundKernels:
    """The `Launcher` that runners are given."""

    def __init__(
        self, kernels: Mapping[str, Kernel], platform: Platform, tiles: Tiles | None = None
    ) -> None:
        self.kernels = {name: Kernel.of(kernel) for name, kernel in kernels.items()}
        self.tiles = tiles or Tiles()
        self.platform = platform
        self._observer = Observer()
        self._known: dict[object, tuple[Call, list[_Output]]] = {}
        self._unchecked: dict[int, tuple[Signature, Parameter, Tensor]] = {}
        self.recorder = Recorder(self._run, self.tiles.edges, skips_collectives=platform.is_dry)

    @property
    def observer(self) -> Observer:
        return self._observer

    @contextmanager
    def observed_by(self, observer: Observer) -> Iterator[None]:
        outer, self._observer = self._observer, observer
        try:
            yield
        finally:
            self._observer = outer

    def fused_stages(self, fused: bool, joined: bool = True) -> AbstractContextManager[None]:
        """Within it, stages are fused or not, whatever the platform, and nothing observes them."""
        observer = Observer()
        observer.fused, observer.joins_stages = fused, joined
        return self.observed_by(observer)

    def stage(self, name: str) -> AbstractContextManager[None]:
        return self._queuing(self.recorder.fusing(name))

    def layer(self) -> AbstractContextManager[None]:
        """Within it, fused stages share a launch, unless a collective comes between them."""
        joined = self._observer.joins_stages
        return self._queuing(self.recorder.joining_stages() if joined else nullcontext())

    @contextmanager
    def _queuing(self, queue: AbstractContextManager[None]) -> Iterator[None]:
        fused = self.platform.is_card if self._observer.fused is None else self._observer.fused
        try:
            with queue if fused else nullcontext():
                yield
        except BaseException:
            self._unchecked.clear()
            raise

    def __call__(self, name: str, *tensors: Tensor, **options: object) -> Any:
        # Checking a call takes longer than running a small one, and every layer makes the same.
        with DisableTorchFunction():
            key = name, *[(t.shape, t.dtype, t.is_contiguous()) for t in tensors], repr(options)
            if key not in self._known:
                if len(self._known) >= _CALLS_REMEMBERED:
                    self._known.clear()
                self._known[key] = self._bind(name, tensors, options)
        like, wanted = self._known[key]
        outputs = [self.blank(*output) for output in wanted]
        if self._observer.checks:
            for parameter, output in zip(
                like.signature.tensors[len(tensors) :], outputs, strict=True
            ):
                self._unchecked[id(output)] = like.signature, parameter, output
        arguments = [*tensors, *outputs]
        call = Call(like.kernel, like.signature, arguments, like.options, like.specialisation)
        self.recorder.launch(name, call)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _run(self, name: str, call: Call) -> None:
        outputs = [self._unchecked.pop(id(tensor), None) for tensor in call.tensors]
        self._observer.launching(name, call)
        self.platform.run(call, self._observer.checks)
        for output in filter(None, outputs):
            _require_written(*output)

    def _bind(
        self, name: str, tensors: Sequence[Tensor], options: dict[str, object]
    ) -> tuple[Call, list[_Output]]:
        if name not in self.kernels:
            raise ZooError(f"the runner launches {name!r}, which build_kernels did not return")
        signature, rows = signature_of(self.kernels[name]), len(tensors[0])
        wanted = [_output(name, parameter, rows) for parameter in signature.tensors[len(tensors) :]]
        if "tile_rows" in signature.options:
            options.setdefault("tile_rows", tile_rows_for(rows))
        outputs = (torch.empty(shape, dtype=dtype, device="meta") for shape, dtype in wanted)
        call = Call.bind(
            self.tiles.applied_to(self.kernels[name], rows), *tensors, *outputs, **options
        )
        return replace(call, tensors=()), wanted

    def selected(self, name: str, indices: Tensor) -> None:
        if type(self._observer).selected is not Observer.selected:
            self.recorder.flush()
        self._observer.selected(name, indices)

    def added(self, branch: Tensor) -> None:
        self._observer.added(branch)

    def received(self, step: Step, name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        if (handed := step.handed.get(name)) is None:
            if type(self._observer) is Observer and not self.platform.is_dry:  # it is not alone
                raise ZooError(f"a layer takes {name!r}, which no earlier layer put in step.handed")
            handed = self.blank(shape, dtype).zero_()
        return self._observer.received(name, handed)

    def blank(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return (self.platform.blank if self._observer.checks else self.platform.empty)(shape, dtype)

    def place(self, tensor: Tensor) -> Tensor:
        return self.platform.place(tensor)


def _output(kernel: str, parameter: Parameter, rows: int) -> _Output:
    if parameter.dtype is None or parameter.open_rank or parameter.sizes.count(None) > 1:
        raise ZooError(
            f"pass {parameter.name} to kernel {kernel}: its annotation does not fix its shape"
        )
    return [rows if size is None else size for size in parameter.sizes], parameter.dtype


def _require_written(signature: Signature, parameter: Parameter, output: Tensor) -> None:
    unwritten = output.isnan() if output.is_floating_point() else output == poison(output.dtype)
    if output.dtype.itemsize > 1 and unwritten.any():  # a byte's poison is also an ordinary value
        raise KernelError(
            f"kernel {signature.name}, {signature.source}: {parameter.name}"
            f"{unwritten.nonzero()[0].tolist()} was never written, or is NaN"
        )
