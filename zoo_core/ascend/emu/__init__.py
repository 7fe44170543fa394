"""Execute the tensor graph that PyPTO exports, with torch. It knows opcodes, never models."""

from collections.abc import Hashable
from weakref import WeakKeyDictionary

from torch import Tensor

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
        programs = _programs.get(call.kernel) or _programs.setdefault(call.kernel, {})
        key = call.specialisation, checks
        if key not in programs:
            programs[key] = Program(trace(call), checks)
        programs[key].run(call.tensors)
