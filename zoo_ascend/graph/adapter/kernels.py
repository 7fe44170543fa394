"""The inside of what `pypto.frontend.jit` returns."""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any

import pypto
import torch
from pypto import pypto_impl
from pypto.frontend.parser.diagnostics import Source
from pypto.frontend.parser.entry import JitCallableWrapper

from zoo_ascend.graph.adapter import spellings
from zoo_core.errors import ZooError
from zoo_core.plugin.kernel import Jit, Kernel

_NEVER_EARLY = 2
_VERIFYING_MODULES = ("pypto.frontend.parser.entry", "pypto.pil.compile_pipeline")


def _needing_no_card(set_run_mode: Callable[[Jit], None]) -> Callable[[Jit], None]:
    """With CANN but no card, 0.2.1 refuses to define a kernel, which `emu` could still run."""

    def as_in_0_2_0(jit: Jit) -> None:
        try:
            set_run_mode(jit)
        except Exception:
            if not is_for_a_card(jit):
                raise

    return as_in_0_2_0


JitCallableWrapper._set_run_mode = _needing_no_card(JitCallableWrapper._set_run_mode)


def function_of(kernel: Kernel) -> Any:
    return kernel.jit._original_func


def annotations_of(kernel: Kernel) -> list[pypto.Tensor]:
    return list(kernel.jit._cached_signature[0])


def option_names(kernel: Kernel) -> tuple[str, ...]:
    return tuple(kernel.jit._cached_signature[1])


def parsed_annotations(kernel: Kernel) -> list[pypto.Tensor]:
    """As the last compile read them from the kernel's file."""
    parsed = kernel.jit._parser and kernel.jit._parser._signature_cache
    return list(parsed[0]) if parsed else []


def states_its_dtype(annotation: pypto.Tensor) -> bool:
    name = "status_dtype" if hasattr(annotation, "status_dtype") else "explicit_dtype"
    return getattr(annotation, name) is not None


def seeing(variables: Mapping[str, object], jit: Jit) -> Jit:
    """`jit` keeps the variables of its caller. Give it those around the kernel instead."""
    jit._captured_locals = dict(variables)
    return jit


def split_arguments(
    kernel: Kernel, args: Sequence[object], kwargs: Mapping[str, object]
) -> tuple[list[torch.Tensor], dict[str, object]]:
    """The tensors, and every option's value."""
    try:
        tensors, options, _ = kernel.jit._parse_call_args(args, kwargs)
    except Exception as error:  # a RuntimeError in 0.2.0, and a class of PyPTO's own later
        raise ZooError(f"kernel {kernel.jit.__name__}: {error}") from error
    return tensors, options


def as_pypto_tensors(kernel: Kernel, tensors: Sequence[torch.Tensor]) -> list[pypto.Tensor]:
    return list(kernel.jit._convert_tensors_with_metadata(tensors, annotations_of(kernel)))


def use_the_parser(jit: Jit) -> bool:
    """CANN 9.2's default front end exports a graph without its loops, so zoo takes the other.

    Returns whether the kernel had the new one.
    """
    if had_the_new_one := bool(getattr(jit, "_use_new_ir", False)):
        spellings.accept_new_front_end_syntax()
        jit._use_new_ir = False
    return had_the_new_one


def stop_at(kernel: Kernel, stage: int, options: Mapping[str, object]) -> None:
    """In a child: have the kernel's next compile need no card, and end after `stage`."""
    use_the_parser(kernel.jit)
    kernel.jit.kwargs = dict(options)
    off = type(pypto.get_host_options()["compile_monitor_enable"])()  # False, but 0 since 0.2.1
    host_options = {"compile_stage": stage, "compile_monitor_enable": off}
    kernel.jit._host_options = {**(kernel.jit._host_options or {}), **host_options}
    kernel.jit._runtime_options = {
        **kernel.jit._runtime_options,
        "run_mode": int(pypto.RunMode.SIM),
    }
    kernel.jit._verify_options = None
    # The stock one feeds the interpreter zeros. CANN 9.2 has made it a function.
    kernel.jit._setup_verify_data = _skip
    for module in filter(None, map(sys.modules.get, _VERIFYING_MODULES)):
        vars(module)["setup_verify_data"] = _skip


def _skip(*_: object, **__: object) -> None:
    pass


def after_reading_a_source(check: Callable[[Callable[..., object]], None]) -> None:
    """`check` gets each function whose file the parser has read, or failed to."""
    read = Source.__init__

    def read_and_check(source: Any, function: Callable[..., object]) -> None:
        try:
            read(source, function)
        finally:
            check(function)

    Source.__init__ = read_and_check


def launch_on_card(
    kernel: Kernel, tensors: Sequence[torch.Tensor], options: Mapping[str, object]
) -> None:
    """Whatever run mode the kernel was made with: in the other one, nothing is computed."""
    with _run_mode(kernel, pypto.RunMode.NPU, **_card_options()):
        kernel(*tensors, **options)


@cache
def _card_options() -> dict[str, int]:
    """Under capture, 0.2.1 starts its control CPU early, which can leave HCCL none.

    0.2.0 refuses the option that stops it.
    """
    known = pypto.config.get_current_scope().get_options("runtime")
    return {"launch_early_mode": _NEVER_EARLY} if "launch_early_mode" in known else {}


def compile_as_a_launch_does(kernel: Kernel, tensors: Sequence[torch.Tensor]) -> None:
    """What PyPTO's launch does in this process, but for the cores' binaries, which need CANN."""
    with _run_mode(kernel, pypto.RunMode.SIM), pypto.options("jit_scope"):
        pypto_impl.Reset()
        kernel.jit.compile(tensors, annotations_of(kernel))


@contextmanager
def _run_mode(kernel: Kernel, mode: int, **defaults: int) -> Iterator[None]:
    use_the_parser(kernel.jit)
    own = kernel.jit._runtime_options
    kernel.jit._runtime_options = {**defaults, **own, "run_mode": int(mode)}
    try:
        yield
    finally:
        kernel.jit._runtime_options = own


def is_for_a_card(jit: Jit) -> bool:
    return bool(jit._runtime_options.get("run_mode") == pypto.RunMode.NPU)


def options_key(jit: Jit) -> object:
    """The options of the launch that is under way, as jit's own cache tells them apart."""
    return jit._make_hashable(jit.kwargs)


def divert_launches(
    around_a_call: Callable[[Jit], AbstractContextManager[None]],
    of_a_kernel: Callable[[Jit, Sequence[torch.Tensor], object], None],
    of_a_function: Callable[..., None],
    synchronize: Callable[[], None],
) -> None:
    """jit still parses the arguments, as it does on a card."""
    # 0.2.1 would turn each of zoo's errors into one of its own.
    call = inspect.unwrap(JitCallableWrapper.__call__)

    def call_within(jit: Jit, *args: object, **kwargs: object) -> None:
        with around_a_call(jit):
            call(jit, *args, **kwargs)

    JitCallableWrapper.__call__ = call_within
    JitCallableWrapper._execute_kernel = of_a_kernel
    pypto.runtime._device_run_once_data_from_host = of_a_function
    pypto.runtime._device_synchronize = synchronize
