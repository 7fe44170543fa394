"""Execute the tensor graph that PyPTO exports, with torch. It knows opcodes, never models."""

from collections.abc import Hashable
from weakref import WeakKeyDictionary

from torch import Tensor

from zoo_core.ascend.emu.outputs import run_checking_outputs
from zoo_core.ascend.emu.packing import keep_constant
from zoo_core.ascend.emu.program import Program
from zoo_core.ascend.graph.call import Call, Kernel
from zoo_core.ascend.graph.recording import trace
from zoo_core.ascend.platform import Platform

_programs: WeakKeyDictionary[Kernel, dict[Hashable, Program]] = WeakKeyDictionary()


class Emu(Platform):
    name = "emu"

    def keep_constant(self, weights: Tensor) -> None:
        keep_constant(weights)

    def run(self, call: Call, checks: bool = False) -> None:
        self.program(call, checks).run(call.tensors)

    def run_alone(self, call: Call, checks: bool) -> None:
        if checks:
            run_checking_outputs(self.program(call, checks), call.tensors)
        else:
            self.run(call, checks)

    def program(self, call: Call, checks: bool, lenient: bool = False) -> Program:
        programs = _programs.get(call.kernel) or _programs.setdefault(call.kernel, {})
        key = call.specialisation, checks, lenient
        if key not in programs:
            programs[key] = Program(trace(call), checks, lenient)
        return programs[key]
