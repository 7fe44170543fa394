"""A kernel as a `torch.library` op, which is how vLLM and transformers call PyPTO on Ascend."""

import inspect
from collections.abc import Collection, Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor

from zoo_ascend.graph.adapter.kernels import function_of
from zoo_ascend.graph.call import Call, Signature, signature_of
from zoo_ascend.graph.recording import trace
from zoo_ascend.platforms import Platform, select_platform
from zoo_core.errors import ZooError
from zoo_core.ops.tiles import tile_rows_for
from zoo_core.plugin.kernel import Kernel

_SCHEMA_TYPES = {int: "int", float: "float", bool: "bool", str: "str"}
_ANY_SIZE = 128

# torch cannot forget an op that a compiled graph may name, so these are kept for good.
_registered: dict[object, Any] = {}


def register(kernel: Kernel, writes: Collection[str] | None, fixed: Mapping[str, object]) -> Any:
    kernel = Kernel.of(kernel)
    signature = signature_of(kernel)
    names = [parameter.name for parameter in signature.tensors]
    writes = [writes] if isinstance(writes, str) else writes
    if unknown := {*(writes or ())} - {*names} | fixed.keys() - {*signature.options}:
        raise ZooError(
            f"kernel {signature.name} has no such parameter: {', '.join(sorted(unknown))}"
        )
    key = kernel, None if writes is None else frozenset(writes), repr(fixed)
    if key not in _registered:
        written = _written(kernel, fixed) if writes is None else frozenset(writes)
        _registered[key] = _define(kernel, written, fixed)
    return _registered[key]


def _define(kernel: Kernel, written: frozenset[str], fixed: Mapping[str, object]) -> Any:
    signature = signature_of(kernel)
    free = [name for name in signature.options if name not in fixed]
    count = len(signature.tensors)

    def run(*args: Any) -> None:
        # A layer's input is often a slice, and its weight a Parameter.
        tensors = [
            tensor.detach() if parameter.name in written else tensor.detach().contiguous()
            for parameter, tensor in zip(signature.tensors, args, strict=False)
        ]
        given = {
            n: value for n, value in zip(free, args[count:], strict=False) if value is not None
        }
        call = _bind(kernel, tensors, {**fixed, **given})
        if len(written) < count and (undeclared := _names_written(call) - written):
            raise ZooError(
                f"kernel {signature.name} writes {', '.join(sorted(undeclared))}, which torch "
                "takes to be only read. Give torch_op every output's name in `writes`."
            )
        if len(devices := {tensor.device for tensor in tensors}) > 1:
            listed = " and ".join(sorted(map(str, devices)))
            raise ZooError(f"the tensors of kernel {signature.name} are on {listed}")
        _platform(tensors[0].device).run(call)

    parameters = [
        f"Tensor(a{index}!) {parameter.name}"
        if parameter.name in written
        else f"Tensor {parameter.name}"
        for index, parameter in enumerate(signature.tensors)
    ]
    parameters += [f"{_schema_type(kernel, name)}? {name}=None" for name in free]
    name = _unused_name(signature)
    op = torch.library.custom_op(
        f"zoo::{name}", run, mutates_args=written, schema=f"({', '.join(parameters)}) -> ()"
    )
    op.register_fake(lambda *_: None)  # the outputs are arguments, so there is no shape to work out
    return getattr(torch.ops.zoo, name).default


def _bind(kernel: Kernel, tensors: list[Tensor], options: dict[str, object]) -> Call:
    if kernel.op and "tile_rows" in signature_of(kernel).options:
        options.setdefault("tile_rows", tile_rows_for(len(tensors[0])))
    return Call.bind(kernel, *tensors, **options)


def _written(kernel: Kernel, fixed: Mapping[str, object]) -> frozenset[str]:
    """From a trace, if the annotations are enough for one. Otherwise any tensor may be written."""
    parameters = signature_of(kernel).tensors
    tensors = [
        torch.empty([size or _ANY_SIZE for size in p.sizes], dtype=p.dtype, device="meta")
        for p in parameters
        if p.dtype and not p.open_rank
    ]
    try:
        if len(tensors) == len(parameters):
            return _names_written(_bind(kernel, tensors, dict(fixed)))
    except ZooError:  # it needs an option, or other sizes; a real error comes again at the launch
        pass
    return frozenset(parameter.name for parameter in parameters)


def _names_written(call: Call) -> frozenset[str]:
    return frozenset(call.signature.tensors[i].name for i in trace(call).written_arguments())


def _schema_type(kernel: Kernel, option: str) -> str:
    parameter = inspect.signature(function_of(kernel)).parameters[option]
    for kind in (parameter.annotation, type(parameter.default)):
        if kind in _SCHEMA_TYPES:
            return _SCHEMA_TYPES[kind]
    raise ZooError(
        f"a torch op can take {option} of kernel {kernel.jit.__name__} only if it is annotated as "
        f"int, float, bool or str. Otherwise fix its value: torch_op(kernel, {option}=...)."
    )


def _unused_name(signature: Signature) -> str:
    name, number = signature.name, 1
    while hasattr(torch.ops.zoo, name):
        number += 1
        name = f"{signature.name}_{number}"
    return name


@cache
def _platform(device: torch.device) -> Platform:
    if device.type not in ("cpu", "npu"):
        raise ZooError(f"a kernel runs on npu, or on emu for tensors on the cpu, not on {device}")
    return select_platform("emu") if device.type == "cpu" else select_platform("npu", device.index)
