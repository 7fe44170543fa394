"""`pypto.jit`, which 0.2.0 lacks. It has had two meanings.

In PyPTO 0.1 it ran a plain function on `pypto.from_torch` tensors, in a `pypto.function` block.
Since CANN 9.2 it is another name for `pypto.frontend.jit`. The kernel's annotations tell which.
"""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import wraps
from typing import Any
from unittest.mock import patch

import pypto

from zoo_ascend.graph.adapter import history, kernels, spellings
from zoo_ascend.graph.call import state_of
from zoo_ascend.graph.inline import Recording

Function = Callable[..., Any]
Record = Callable[[Recording], AbstractContextManager[Any]]
Launch = Callable[[Recording, Sequence[pypto.Tensor]], None]

_KINDS_OF_OPTION = ("codegen", "pass", "runtime")  # the others are for debugging on a card


def either_jit(record: Record, launch: Launch) -> Function:
    def jit(function: Function | None = None, **options: Any) -> object:
        variables = dict(sys._getframe(1).f_locals)

        def decorate(function: Function) -> object:
            if not any(map(_describes_a_tensor, function.__annotations__.values())):
                return _as_in_0_1(function, options, record, launch)
            spellings.note("`pypto.jit` for `pypto.frontend.jit`", "9.2")
            return kernels.seeing(variables, pypto.frontend.jit(function, **options))

        return decorate(function) if function else decorate

    return jit


def _describes_a_tensor(annotation: object) -> bool:
    if isinstance(annotation, str):  # after `from __future__ import annotations`
        return "Tensor(" in annotation or "Tensor[" in annotation
    return hasattr(annotation, "to_tensor") and annotation is not pypto.Tensor


def _as_in_0_1(
    function: Function, options: Mapping[str, Any], record: Record, launch: Launch
) -> Function:
    recordings: dict[str, Recording] = {}
    place = function.__code__.co_filename, function.__code__.co_firstlineno

    @wraps(function)
    def kernel(*args: Any, **kwargs: object) -> None:
        if not (tensors := [arg for arg in args if isinstance(arg, pypto.Tensor)]):
            raise TypeError(
                f"kernel {function.__name__} has no annotated tensor, so it takes what "
                "pypto.from_torch returns. To pass torch tensors, annotate each parameter, as in "
                "`x: pypto.Tensor([], pypto.DT_FP32)`."
            )
        spellings.note("`pypto.jit` on `pypto.from_torch` tensors", history.OLD_JIT)
        given = {str(place): arg for place, arg in enumerate(args)} | kwargs
        others = {k: v for k, v in given.items() if not isinstance(v, pypto.Tensor)}
        key = repr(([_layout(tensor) for tensor in tensors], others, state_of(others)))
        if key not in recordings:
            named = list(map(_named, function.__code__.co_varnames, args))
            recording = Recording(function.__name__, named, *place)
            with _settings_of_0_1(options), record(recording) as paths:
                for _ in paths:
                    function(*named, **kwargs)
            recordings[key] = recording
        launch(recordings[key], tensors)

    return kernel


def _layout(tensor: pypto.Tensor) -> tuple[list[int], object, object]:
    return [n if isinstance(n, int) else -1 for n in tensor.shape], tensor.dtype, tensor.format


def _named(name: str, arg: object) -> object:
    """A tensor like `arg` that has its parameter's name, so that findings can use that name."""
    if not isinstance(arg, pypto.Tensor):
        return arg
    shape, dtype, layout = _layout(arg)
    return pypto.Tensor(shape, dtype, name, layout, arg.data_ptr, arg.device, arg.ori_shape)


@contextmanager
def _settings_of_0_1(options: Mapping[str, Any]) -> Iterator[None]:
    """Options that have since been removed are left out. They steered only the speed."""
    scope, set_cube_tile = pypto.get_current_scope(), pypto.set_cube_tile_shapes

    def known(kind: str, given: Mapping[str, object] | None) -> dict[str, object]:
        return {k: v for k, v in (given or {}).items() if scope.has(f"{kind}.{k}")}

    def set_pass_options(**given: object) -> None:
        pypto.set_options(pass_options=known("pass", given))

    def set_cube_tile_shapes(
        m: object,
        k: object,
        n: object,
        enable_multi_data_load: bool = False,
        enable_split_k: bool = False,
    ) -> None:
        set_cube_tile(m, k, n, enable_split_k)

    def set_operation_config(**given: object) -> None:
        pypto.set_options(operation_options=known("operation", given))

    kept = {f"{k}_options": known(k, options.get(f"{k}_options")) for k in _KINDS_OF_OPTION}
    with (
        patch.multiple(
            pypto, set_pass_options=set_pass_options, set_cube_tile_shapes=set_cube_tile_shapes
        ),
        patch.object(pypto.experimental, "set_operation_config", set_operation_config, create=True),
        pypto.options("jit_scope", **kept),
    ):
        yield
