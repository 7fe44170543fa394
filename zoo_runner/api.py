"""The Python interface: the functions that `zoo_core` exports."""

import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from inspect import signature
from pathlib import Path
from typing import Any

from zoo_ascend.graph.call import Call
from zoo_ascend.lowering import CompiledKernel, compile_fully
from zoo_ascend.platforms import Npu, select_platform
from zoo_ascend.races.findings import Race
from zoo_ascend.races.launches import check_calls
from zoo_core.errors import ZooError
from zoo_core.host import progress
from zoo_core.plugin.kernel import Kernel
from zoo_runner.choice import choose
from zoo_runner.engine.model import Model
from zoo_runner.engine.start import start_engine
from zoo_runner.execution import torch_ops
from zoo_runner.execution.build import Build
from zoo_runner.execution.source import PathOrName
from zoo_runner.profiling.kernels import KernelProfile, profile_kernel
from zoo_runner.profiling.outputs import prepare_folder
from zoo_runner.tuning.kernel import Tuning, tune_kernel
from zoo_runner.validation.cases.settings import Settings
from zoo_runner.validation.diagnosis.dump import relaunch_dump
from zoo_runner.validation.report import Report
from zoo_runner.validation.run import run_validation


def load(
    name_or_path: PathOrName,
    weights: PathOrName | None = None,
    platform: str = "auto",
    dtype: str = "bfloat16",
    *,
    revision: str | None = None,
    device: int | None = None,
    speculative: str | None = None,
    quantization: str | None = None,
    tensor_parallel_size: int = 1,
    data_parallel_size: int = 1,
    enforce_eager: bool = False,
    plugin: str | None = None,
    override: str | Sequence[str] | None = None,
) -> Model:
    """A listed name, a checkpoint folder or a hub id. A bare name downloads its weights.

    Each `override` is "OP=FILE.py:NAME", and puts a variant of a kernel in the model.
    """
    chosen = choose(name_or_path, published_weights=True, runs=True, **_model_options(locals()))
    return Model(start_engine(*chosen, enforce_eager))


def validate(
    name_or_path: PathOrName,
    weights: PathOrName | None = None,
    platform: str = "auto",
    dtype: str = "bfloat16",
    *,
    revision: str | None = None,
    device: int | None = None,
    speculative: str | None = None,
    quantization: str | None = None,
    tensor_parallel_size: int = 1,
    plugin: str | None = None,
    override: str | Sequence[str] | None = None,
    layers: int | None = None,
    batch: int | None = None,
    prompt_len: int | None = None,
    decode_steps: int | None = None,
    seed: int = 0,
    only: str | None = None,
    save_data: PathOrName | None = None,
    golden_data: PathOrName | None = None,
    twin: str | None = None,
    dump: PathOrName | None = None,
) -> Report:
    """Compare the kernels with transformers. A bare name uses synthetic weights.

    A failed comparison is a report whose verdict is "fail", not an exception.
    """
    source, build, target = choose(name_or_path, runs=True, **_model_options(locals()))
    sizes = (layers, batch, prompt_len, decode_steps)
    settings = Settings(
        build, *sizes, seed, only, _path(save_data), _path(golden_data), twin, dump=_path(dump)
    )
    return run_validation(source, target, settings)


def relaunch(folder: PathOrName) -> list[str]:
    """Launch the op in a `--dump` folder again on `emu`, as its source is now.

    Returns a sentence for each output that still differs from the naive version's.
    """
    return relaunch_dump(Path(folder).expanduser())


def _model_options(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a function's arguments that choose and build a model."""
    names = {*signature(choose).parameters, *signature(Build).parameters}
    return {name: value for name, value in arguments.items() if name in names}


def _path(path: PathOrName | None) -> Path | None:
    return None if path is None else Path(path).expanduser()


def launch(
    kernel: Kernel, *args: object, platform: str = "auto", checks: bool = False, **kwargs: object
) -> None:
    """Run any `@pypto.frontend.jit` kernel on torch tensors. It writes its outputs in place.

    With `checks`, `emu` refuses what a validation would: see docs/platforms.md.
    """
    select_platform(platform).launch(kernel, *args, checks=checks, **kwargs)


def compile(
    kernel: Kernel, *args: object, dump_code: PathOrName | None = None, **kwargs: object
) -> CompiledKernel:
    """Put a kernel through the hardware rules and all of PyPTO's passes. Meta tensors will do.

    Returns its use of each buffer, or raises `ZooError`. `dump_code` is a new folder for the
    device C++ of each task.
    """
    call = Call.bind(kernel, *args, **kwargs)
    if folder := _path(dump_code):
        prepare_folder(folder)
    return compile_fully(call, dump_code=folder and folder.absolute())


def profile(
    kernel: Kernel, *args: object, cost_model: bool = False, **kwargs: object
) -> KernelProfile:
    """Simulate one launch on a 910B. The result has the fields of `zoo profile --json`.

    Nothing is computed or written, and meta tensors will do for all but the INT32 arguments that
    hold sizes or offsets. `cost_model` also runs PyPTO's own cost model.
    """
    call = Call.bind(kernel, *args, **kwargs)
    return profile_kernel(call.signature.name, call, second_opinion=cost_model)


def races(kernel: Kernel, *args: object, **kwargs: object) -> list[Race]:
    """The races that this launch would have on a card, by the installed PyPTO's own runtime.

    The list is empty if there is none. Nothing is computed or written, and meta tensors will do
    as they do for `profile`. It needs g++. docs/races.md says what it can find.
    """
    call = Call.bind(kernel, *args, **kwargs)
    (check,) = check_calls([call])
    if isinstance(check, ZooError):
        raise check
    check.warn_of_harmless_writes()
    return check.races


def tune(
    make_kernel: Callable[..., Kernel],
    choices: Mapping[str, Iterable[Any]],
    *args: object,
    platform: str = "auto",
    **kwargs: object,
) -> Tuning:
    """Try `make_kernel(**choice)` on these arguments, and return the quickest with the whole table.

    `choices` maps each keyword to its values. A choice is dropped if it does not compile, races, or
    changes the result that the first one gives on `emu`. Times are simulated, or on `npu` by the
    card's clock. Nothing is written, and progress goes to stderr.
    """
    target = select_platform(platform)
    with progress.listening(lambda text, _: print(text, file=sys.stderr)):
        return tune_kernel(
            make_kernel,
            choices,
            lambda kernel: Call.bind(kernel, *args, **kwargs),
            target if isinstance(target, Npu) else None,
        )


def torch_op(kernel: Kernel, *, writes: Collection[str] | None = None, **options: object) -> Any:
    """Register a kernel as a `torch.library` op, which `torch.compile` keeps in its graph.

    The op takes the kernel's arguments, and writes its outputs in place: on the card for tensors
    that are there, and on `emu` for the host's. `writes` names the outputs, for a kernel whose
    annotations leave its shapes open. Each of `options` is fixed, and left out of the op.
    """
    return torch_ops.register(kernel, writes, options)
