"""Send PyPTO's launches to the emulator: those of `jit`, and those of `pypto.function`."""

import os
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch
from weakref import WeakKeyDictionary

import pypto
import torch

from zoo_ascend.arguments import LaunchArguments
from zoo_ascend.building import build_folder
from zoo_ascend.compiled_copy import Compiled, CompiledCopies, CompiledCopy
from zoo_ascend.emu import Emu
from zoo_ascend.emu.program import Program
from zoo_ascend.graph.adapter import kernels, spellings
from zoo_ascend.graph.call import Call, Parameter, Signature, signature_of, source_of
from zoo_ascend.graph.findings import hearing_warnings, warn
from zoo_ascend.graph.inline import Recording, tensor_behind
from zoo_ascend.graph.ir import Graph
from zoo_ascend.graph.slips import explain
from zoo_ascend.headers import precompiled_header, write_compiler
from zoo_ascend.lowering import Toolchain
from zoo_ascend.stand_in.memory import CardTensor, on_host
from zoo_ascend.stand_in.old_jit import either_jit
from zoo_ascend.stand_in.special_values import run_allowing_special_values
from zoo_ascend.stand_in.stream import STREAM
from zoo_core.errors import Finding, KernelError, ZooError
from zoo_core.plugin.kernel import Jit, Kernel

_NEW_FRONT_END = (
    "it takes this PyPTO's new front end, which zoo cannot read, so zoo used the old one",
    "Pass new_ir=False to jit, so that a card runs what was checked.",
)


@dataclass
class KernelLog:
    """What befell the kernels of one source. A factory makes many, and they count as one."""

    launches: int = 0
    findings: dict[Finding, None] = field(default_factory=dict)  # a set, in order


class Launches:
    def __init__(self, checks: bool) -> None:
        self.checks = checks
        self.as_a_card = False
        """Platform npu sets it. Then PyPTO compiles each kernel in this process, and a fault
        shows only when the host waits. A script is better served by an error at its launch."""
        self.count = 0
        self.compiles = 0
        self.logs: dict[tuple[str, str], KernelLog] = defaultdict(KernelLog)
        """By each kernel's name and source. An error is here even if the script caught it."""
        self._compiled: WeakKeyDictionary[Jit, set[str]] = WeakKeyDictionary()
        self.watcher: Callable[[Graph, LaunchArguments, Compiled], None] | None = None
        """Sees each launch before it runs, and may ask for its compile."""
        self._copies = CompiledCopies()
        self._recording: Recording | None = None
        self._programs: WeakKeyDictionary[Recording, Program] = WeakKeyDictionary()
        self._function = pypto.function

    def intercept(self) -> None:
        def execute_kernel(jit: Jit, tensors: Sequence[torch.Tensor], _: object) -> None:
            self._launch_kernel(Kernel(jit), tensors)

        wait = partial(STREAM.synchronise, "synchronize()")
        execute = _outside_dynamo(execute_kernel)
        kernels.divert_launches(self._calling, execute, self._launch_last_function, wait)
        spellings.accept_later_spellings()
        pypto.function = self._record_function
        pypto.jit = either_jit(self._record, self._launch_recording)

    def run(self, program: Program, tensors: Sequence[torch.Tensor]) -> None:
        """Every launch ends here, with host tensors."""
        self.count += 1
        with self._logging(program.graph.name, program.graph.source) as log:
            log.launches += 1
            if self.checks:
                run_allowing_special_values(program, tensors)
            else:
                program.run(tensors)

    @contextmanager
    def _logging(self, name: str, source: str) -> Iterator[KernelLog]:
        log = self.logs[name, source]

        def keep(finding: Finding) -> None:
            log.findings[replace(finding, source=finding.source or source)] = None

        try:
            with hearing_warnings(keep):
                yield log
        except ZooError as error:
            for finding in error.findings or [Finding("launch", source, str(error))]:
                keep(finding)
            raise
        except Exception as error:
            keep(explain(error))
            raise

    @contextmanager
    def _calling(self, jit: Jit) -> Iterator[None]:
        with self._logging(jit.__name__, source_of(Kernel(jit))):
            if kernels.use_the_parser(jit):
                warn(jit.__name__, Finding("trace", source_of(Kernel(jit)), *_NEW_FRONT_END))
            signature_of(jit)  # it names slips in the annotations, which PyPTO would trip over
            yield

    def _launch_kernel(self, kernel: Kernel, tensors: Sequence[torch.Tensor]) -> None:
        if len(devices := {str(tensor.device) for tensor in tensors}) > 1:  # 0.2.1 does not look
            listed = " and ".join(sorted(devices))
            raise RuntimeError(f"a kernel's tensors must be on the same device, not on {listed}")
        for_card = kernels.is_for_a_card(kernel.jit)
        if for_card and not all(isinstance(tensor, CardTensor) for tensor in tensors):
            raise ZooError(
                f"kernel {kernel.jit.__name__} runs on npu, but its tensors are on the host"
            )
        call = _as_a_card_binds(kernel, [on_host(t).view(t.shape or [1]) for t in tensors])
        as_a_card = for_card and self.as_a_card
        if as_a_card and call.specialisation not in self._compiled.setdefault(kernel.jit, set()):
            _compile(kernel, tensors)
            self._compiled[kernel.jit].add(call.specialisation)
            self.compiles += 1
        program = Emu().program(call, self.checks, lenient=True)
        axes = [parameter.dynamic_axes for parameter in call.signature.tensors]
        compiled = partial(self._copies.of, program.traced, partial(CompiledCopy.of_call, call))
        self._submit(program, call.tensors, axes, compiled, unawaited=as_a_card)

    def _submit(
        self,
        program: Program,
        tensors: Sequence[torch.Tensor],
        dynamic_axes: Sequence[Collection[int]],
        compiled: Compiled,
        unawaited: bool = False,
    ) -> None:
        graph, submit = program.traced, STREAM.submit_unawaited if unawaited else STREAM.submit

        def watch() -> None:
            if self.watcher:
                with self._logging(graph.name, graph.source):
                    self.watcher(graph, LaunchArguments.of(graph, tensors, dynamic_axes), compiled)

        try:
            STREAM.submit(watch)
        except KernelError:  # a kernel that races may have other faults, which the log should hold
            with suppress(KernelError):
                submit(partial(self.run, program, tensors))
            raise
        submit(partial(self.run, program, tensors))

    @contextmanager
    def _record_function(self, name: str, *args: object) -> Iterator[Any]:
        caller = sys._getframe(2)
        if caller.f_globals.get("__name__", "").startswith("pypto."):  # jit traces with it too
            with self._function(name, *args) as function:
                yield function
            return
        self._recording = None
        recording = Recording(name, args, caller.f_code.co_filename, caller.f_lineno)
        with self._record(recording) as function:
            yield function
        self._recording = recording

    @contextmanager
    def _record(self, recording: Recording) -> Iterator[Any]:
        if self.watcher:
            with suppress(ZooError):  # its launch then says what is missing
                copy = self._copies.of(recording, CompiledCopy)
                if copy.is_the_copy:
                    with copy.compiling(), recording.block(self._function) as function:
                        yield function
        with self._logging(recording.name, recording.source), recording.of(self._function) as own:
            yield own

    def _launch_last_function(self, *args: pypto.Tensor) -> None:
        if self._recording is None:
            raise ZooError("there is nothing to run: record it first, with pypto.function")
        STREAM.synchronise("a launch from the host")
        self._launch_recording(self._recording, args)

    def _launch_recording(self, recording: Recording, args: Sequence[pypto.Tensor]) -> None:
        with self._logging(recording.name, recording.source):
            tensors = recording.arguments([tensor_behind(tensor) for tensor in args])
            if recording not in self._programs:
                self._programs[recording] = Program(recording.graph, self.checks, lenient=True)
            compiled = partial(self._copies.of, recording, _too_late)
            self._submit(self._programs[recording], tensors, recording.dynamic_axes, compiled)


def _too_late() -> CompiledCopy:
    Toolchain.build()  # this names a missing compiler
    raise ZooError("a pypto.function block is compiled only if it is launched soon after it ends")


def _compile(kernel: Kernel, tensors: Sequence[torch.Tensor]) -> None:
    header = precompiled_header("platform npu on the stand-in card")
    with TemporaryDirectory(dir=build_folder()) as folder, patch.dict(os.environ):
        if header:
            write_compiler(header, Path(folder))
            os.environ["PATH"] = f"{folder}:{os.environ.get('PATH', '')}"
        kernels.compile_as_a_launch_does(kernel, tensors)


def _as_a_card_binds(kernel: Kernel, tensors: Sequence[torch.Tensor]) -> Call:
    """PyPTO takes the shapes from the tensors, whatever sizes the kernel's annotations give."""
    signature, static = signature_of(kernel), []
    pairs = zip(signature.tensors, tensors, strict=True)
    tensors = [_reinterpreted(signature, parameter, tensor) for parameter, tensor in pairs]
    for parameter, tensor in zip(signature.tensors, tensors, strict=True):
        replace(parameter, sizes=(), open_rank=True).check(signature.name, tensor)
        sizes = (-1 if i in parameter.dynamic_axes else n for i, n in enumerate(tensor.shape))
        static.append((tensor.dtype, *sizes))
    specialisation = repr((static, kernels.options_key(kernel.jit)))
    return Call(kernel, signature, tensors, kernel.jit.kwargs, specialisation)


def _reinterpreted(
    signature: Signature, parameter: Parameter, tensor: torch.Tensor
) -> torch.Tensor:
    """A card gets only an address, and scripts keep BOOL and FP8 in UINT8, and ignore signs."""
    wanted, given = parameter.dtype or tensor.dtype, tensor.dtype
    plain_bits = not given.is_floating_point and (
        given.itemsize == 1 or not wanted.is_floating_point
    )
    if wanted == given or wanted.itemsize != given.itemsize or not plain_bits:
        return tensor
    problem = f"argument {parameter.name} is {given}, so its bytes are read as {wanted}"
    remedy = f"Pass its .view({wanted}), since CANN 9.1 checks the types of most arguments."
    warn(signature.name, Finding("argument", signature.source, problem, remedy))
    return tensor.view(wanted)


def _outside_dynamo(function: Callable[..., None]) -> Callable[..., None]:
    """Under `torch.compile`, the emulator must not be compiled. Importing dynamo takes seconds."""

    def call(*args: object) -> None:
        compiling = "torch._dynamo" in sys.modules
        (torch.compiler.disable(function) if compiling else function)(*args)  # type: ignore[no-untyped-call]

    return call
