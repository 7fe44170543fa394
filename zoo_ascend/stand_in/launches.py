"""Send PyPTO's launches to the emulator: those of `jit`, and those of `pypto.function`."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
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
from zoo_ascend.emu.outputs import run_checking_outputs
from zoo_ascend.emu.program import Program
from zoo_ascend.graph.adapter import kernels
from zoo_ascend.graph.call import Call, signature_of
from zoo_ascend.graph.inline import Recording, tensor_behind
from zoo_ascend.graph.ir import Graph
from zoo_ascend.graph.recording import trace
from zoo_ascend.headers import precompiled_header, write_compiler
from zoo_ascend.lowering import Toolchain
from zoo_ascend.stand_in.memory import CardTensor, on_host
from zoo_ascend.stand_in.stream import STREAM
from zoo_core.errors import ZooError
from zoo_core.plugin.kernel import Jit, Kernel


class Launches:
    def __init__(self, checks: bool) -> None:
        self.checks = checks
        self.as_a_card = False
        """Platform npu sets it. Then PyPTO compiles each kernel in this process, and a fault
        shows only when the host waits. A script is better served by an error at its launch."""
        self.count = 0
        self.compiles = 0
        self._compiled: WeakKeyDictionary[Jit, set[str]] = WeakKeyDictionary()
        self.watcher: Callable[[Graph, LaunchArguments, Compiled], None] | None = None
        """Sees each launch before it runs, and may ask for its compile."""
        self._copies = CompiledCopies()
        self._recording: Recording | None = None
        self._function = pypto.function

    def intercept(self) -> None:
        def execute_kernel(jit: Jit, tensors: Sequence[torch.Tensor], _: object) -> None:
            self._launch_kernel(Kernel(jit), tensors)

        wait = partial(STREAM.synchronise, "synchronize()")
        kernels.divert_launches(_outside_dynamo(execute_kernel), self._launch_function, wait)
        pypto.function = self._record_function

    def run(self, program: Program, tensors: Sequence[torch.Tensor]) -> None:
        """Every launch ends here, with host tensors."""
        self.count += 1
        if self.checks:
            run_checking_outputs(program, tensors)
        else:
            program.run(tensors)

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
        if self.watcher:
            STREAM.submit(partial(self._watch, call))
        submit = STREAM.submit_unawaited if as_a_card else STREAM.submit
        submit(partial(self.run, program, call.tensors))

    def _watch(self, call: Call) -> None:
        assert self.watcher
        compiled = partial(self._copies.of, trace(call), partial(CompiledCopy.of_call, call))
        self.watcher(trace(call), LaunchArguments.of_call(call), compiled)

    @contextmanager
    def _record_function(self, name: str, *args: object) -> Iterator[Any]:
        caller = sys._getframe(2)
        if caller.f_globals.get("__name__", "").startswith("pypto."):  # jit traces with it too
            with self._function(name, *args) as function:
                yield function
            return
        self._recording = None
        recording = Recording(name, args, caller.f_code.co_filename, caller.f_lineno)
        if self.watcher:
            with suppress(ZooError):  # its launch then says what is missing
                copy = self._copies.of(recording, CompiledCopy)
                if copy.is_the_copy:
                    with copy.compiling(), self._function(name, *args) as function:
                        yield function
        with recording.of(self._function) as function:
            yield function
        self._recording = recording

    def _launch_function(self, *args: pypto.Tensor) -> None:
        if self._recording is None:
            raise ZooError("there is nothing to run: record it first, with pypto.function")
        tensors = self._recording.arguments([tensor_behind(tensor) for tensor in args])
        STREAM.synchronise("a launch from the host")
        graph = self._recording.graph
        program = Program(graph, self.checks, lenient=True)
        if self.watcher:
            arguments = LaunchArguments.of(graph, tensors, self._recording.dynamic_axes)
            self.watcher(graph, arguments, partial(self._copies.of, self._recording, _too_late))
        self.run(program, tensors)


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
    for parameter, tensor in zip(signature.tensors, tensors, strict=True):
        replace(parameter, sizes=(), open_rank=True).check(signature.name, tensor)
        sizes = (-1 if i in parameter.dynamic_axes else n for i, n in enumerate(tensor.shape))
        static.append((tensor.dtype, *sizes))
    specialisation = repr((static, kernels.options_key(kernel.jit)))
    return Call(kernel, signature, tensors, kernel.jit.kwargs, specialisation)


def _outside_dynamo(function: Callable[..., None]) -> Callable[..., None]:
    """Under `torch.compile`, the emulator must not be compiled. Importing dynamo takes seconds."""

    def call(*args: object) -> None:
        compiling = "torch._dynamo" in sys.modules
        (torch.compiler.disable(function) if compiling else function)(*args)  # type: ignore[no-untyped-call]

    return call
