"""A kernel's signature, and one checked call of it."""

import hashlib
import inspect
import pickle
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import combinations
from weakref import WeakKeyDictionary

import pypto
import torch

from zoo_ascend.graph.adapter import kernels
from zoo_ascend.graph.dtypes import torch_dtype
from zoo_core.errors import Finding, ZooError
from zoo_core.plugin.kernel import Jit, Kernel


@dataclass(frozen=True)
class Parameter:
    """A tensor parameter, as annotated."""

    name: str
    sizes: tuple[int | None, ...]  # None where any size will do
    dynamic_axes: frozenset[int]
    open_rank: bool
    dtype: torch.dtype | None

    def check(self, kernel: str, tensor: object) -> None:
        remedy = "Change the argument, or the parameter's annotation."
        if not isinstance(tensor, torch.Tensor):
            problem = f"must be a torch tensor, not {type(tensor).__name__}"
        elif self.dtype is not None and tensor.dtype != self.dtype:
            problem = f"must be {self.dtype}, not {tensor.dtype}"
        elif not self._fits(tensor.shape):
            wanted = ", ".join("any" if size is None else str(size) for size in self.sizes)
            problem = f"must have shape [{wanted}], not {list(tensor.shape)}"
        elif not tensor.is_contiguous():
            problem, remedy = "must be contiguous", "Pass what its .contiguous() returns."
        else:
            return
        finding = Finding("argument", "", f"argument {self.name} {problem}", remedy)
        error = ZooError(f"argument {self.name} of kernel {kernel} {problem}")
        raise error.with_findings([finding])

    def _fits(self, shape: Sequence[int]) -> bool:
        if len(shape) < len(self.sizes) or (len(shape) > len(self.sizes) and not self.open_rank):
            return False
        pairs = zip(self.sizes, shape, strict=False)
        return all(wanted is None or wanted == size for wanted, size in pairs)


@dataclass(frozen=True)
class Signature:
    name: str
    tensors: tuple[Parameter, ...]
    options: tuple[str, ...]
    source: str


_signatures: WeakKeyDictionary[Jit, Signature] = WeakKeyDictionary()


def source_of(kernel: Kernel) -> str:
    function = kernels.function_of(kernel)
    return f"{inspect.getfile(function)}:{function.__code__.co_firstlineno}"


def signature_of(kernel: Kernel | Jit) -> Signature:
    kernel = Kernel.of(kernel)
    if kernel.jit not in _signatures:
        function, source = kernels.function_of(kernel), source_of(kernel)
        annotated = dict(
            zip(function.__code__.co_varnames, kernels.annotations_of(kernel), strict=False)
        )
        if slip := _slip_in(annotated, function.__annotations__):
            problem, remedy = slip
            error = ZooError(f"kernel {kernel.jit.__name__} ({source}) {problem}. {remedy}")
            raise error.with_findings([Finding("trace", source, f"it {problem}", remedy)])
        tensors = tuple(_parameter(name, tensor) for name, tensor in annotated.items())
        _signatures[kernel.jit] = Signature(
            kernel.jit.__name__, tensors, kernels.option_names(kernel), source
        )
    return _signatures[kernel.jit]


def _slip_in(
    tensors: Mapping[str, pypto.Tensor], annotations: Mapping[str, object]
) -> tuple[str, str] | None:
    """What is wrong with a kernel's annotations, and the remedy."""
    if not tensors and any(isinstance(each, str) for each in annotations.values()):
        return (
            "has no pypto.Tensor parameter, since its annotations are only text",
            "PyPTO reads them as objects, so remove `from __future__ import annotations`.",
        )
    if not tensors:
        return (
            "has no pypto.Tensor parameter",
            "Annotate each tensor, as in `x: pypto.Tensor([], pypto.DT_FP32)`.",
        )
    for (first, one), (second, other) in combinations(tensors.items(), 2):
        if one is other:
            return (
                f"has one annotation object for both {first} and {second}",
                f"PyPTO names the object after its last parameter, and then finds that name "
                f"'{first}' is not defined. Write a pypto.Tensor(...) for each.",
            )
    return None


def _parameter(name: str, annotated: pypto.Tensor) -> Parameter:
    dims = [dim for dim in annotated.shape if dim is not ...]
    dynamic = (
        axis
        for axis, dim in enumerate(dims)
        if isinstance(dim, pypto.SymbolicScalar)
        or dim in (pypto.StatusType.DYN, pypto.StatusType.DYNAMIC)
    )
    return Parameter(
        name=name,
        sizes=tuple(dim if type(dim) is int else None for dim in dims),
        dynamic_axes=frozenset(dynamic),
        open_rank=not dims or len(dims) < len(annotated.shape),
        dtype=torch_dtype(int(annotated.dtype)) if kernels.states_its_dtype(annotated) else None,
    )


@dataclass(frozen=True)
class Call:
    kernel: Kernel
    signature: Signature
    tensors: Sequence[torch.Tensor]
    options: Mapping[str, object]
    specialisation: str
    """Equal for calls of one kernel that PyPTO would record as the same graph."""

    @classmethod
    def bind(cls, kernel: Kernel | Jit, *args: object, **kwargs: object) -> "Call":
        kernel = Kernel.of(kernel)
        signature = signature_of(kernel)
        tensors, options = kernels.split_arguments(kernel, args, kwargs)
        static = []
        for parameter, tensor in zip(signature.tensors, tensors, strict=True):
            parameter.check(signature.name, tensor)
            sizes = (-1 if i in parameter.dynamic_axes else n for i, n in enumerate(tensor.shape))
            static.append((tensor.dtype, *sizes))
        return cls(kernel, signature, tensors, options, repr((static, options, state_of(options))))


def state_of(options: Mapping[str, object]) -> str:
    """What `repr` may not show: an object's attributes, or the middle of a long array."""
    objects = [v for v in options.values() if not isinstance(v, int | float | str | None)]
    return " ".join(map(_digest, objects))


def _digest(value: object) -> str:
    for described in (value, getattr(value, "__dict__", None)):  # a local class cannot be pickled
        with suppress(Exception):
            return hashlib.sha256(pickle.dumps(described)).hexdigest()
    return repr(vars(value))
