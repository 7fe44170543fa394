"""Execute the tensor graph that PyPTO exports, with torch. It knows opcodes, never models."""

from collections.abc import Hashable
from weakref import WeakKeyDictionary

from torch import Tensor

from zoo_ascend.emu.outputs import run_checking_outputs
from zoo_ascend.emu.packing import keep_constant
from zoo_ascend.emu.program import Program
from zoo_ascend.graph.call import Call
from zoo_ascend.graph.recording import trace
from zoo_ascend.platform import Platform
from zoo_core.plugin.kernel import Jit

_programs: WeakKeyDictionary[Jit, dict[Hashable, Program]] = WeakKeyDictionary()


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
        programs = _programs.get(call.kernel.jit) or _programs.setdefault(call.kernel.jit, {})
        key = call.specialisation, checks, lenient
        if key not in programs:
            programs[key] = Program(trace(call), checks, lenient)
        return programs[key]
