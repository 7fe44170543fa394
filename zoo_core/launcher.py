"""Bind a model's named kernels to a platform."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from zoo_core.errors import KernelError, ZooError
from zoo_core.graph.call import Call, Kernel, Parameter, Signature, signature_of
from zoo_core.platforms import Platform
from zoo_core.platforms.base import poison
from zoo_core.step import tile_rows_for


class BoundKernels:
    """The `Launcher` that runners are given."""

    def __init__(self, kernels: Mapping[str, Kernel], platform: Platform) -> None:
        self.kernels = kernels
        self.platform = platform
        self.before_launch: Callable[[str, Call], None] = lambda name, call: None
        self.on_selection: Callable[[str, Tensor], None] = lambda name, indices: None
        self.on_added: Callable[[Tensor], None] = lambda branch: None

    def __call__(self, name: str, *tensors: Tensor, **options: object) -> Any:
        if name not in self.kernels:
            raise ZooError(f"the runner launches {name!r}, which build_kernels did not return")
        signature = signature_of(self.kernels[name])
        rows = len(tensors[0])
        outputs = [self._output(name, p, rows) for p in signature.tensors[len(tensors) :]]
        if "tile_rows" in signature.options:
            options.setdefault("tile_rows", tile_rows_for(rows))
        call = Call.bind(self.kernels[name], *tensors, *outputs, **options)
        self.before_launch(name, call)
        self.platform.run(call)
        if self.platform.checked:
            for parameter, output in zip(signature.tensors[len(tensors) :], outputs, strict=True):
                _require_written(signature, parameter, output)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _output(self, kernel: str, parameter: Parameter, rows: int) -> Tensor:
        unknown = parameter.sizes.count(None)
        if parameter.dtype is None or parameter.open_rank or unknown > 1:
            raise ZooError(
                f"pass {parameter.name} to kernel {kernel}: its annotation does not fix its shape"
            )
        shape = [rows if size is None else size for size in parameter.sizes]
        return self.blank(shape, parameter.dtype)

    def selected(self, name: str, indices: Tensor) -> None:
        self.on_selection(name, indices)

    def added(self, branch: Tensor) -> None:
        self.on_added(branch)

    def blank(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return self.platform.blank(shape, dtype)

    def place(self, tensor: Tensor) -> Tensor:
        return self.platform.place(tensor)


def _require_written(signature: Signature, parameter: Parameter, output: Tensor) -> None:
    unwritten = output.isnan() if output.is_floating_point() else output == poison(output.dtype)
    if output.dtype.itemsize > 1 and unwritten.any():  # a byte's poison is also an ordinary value
        raise KernelError(
            f"kernel {signature.name}, {signature.source}: {parameter.name}"
            f"{unwritten.nonzero()[0].tolist()} was never written, or is NaN"
        )
