"""Execute the tensor graph that PyPTO exports, with torch. It knows opcodes, never models."""

from collections.abc import Hashable
from weakref import WeakKeyDictionary

from torch import Tensor

from zoo_core.graph.call import Call, Kernel
from zoo_core.graph.recording import trace
from zoo_core.platforms.base import Platform
from zoo_core.platforms.emu.packing import keep_constant
from zoo_core.platforms.emu.program import Program

_programs: WeakKeyDictionary[Kernel, dict[Hashable, Program]] = WeakKeyDictionary()


class Emu(Platform):
    name = "emu"

    def keep_constant(self, weights: Tensor) -> None:
        keep_constant(weights)

    def run(self, call: Call) -> None:
        programs = _programs.get(call.kernel) or _programs.setdefault(call.kernel, {})
        key = call.specialisation, self.checked
        if key not in programs:
            programs[key] = Program(trace(call), self.checked)
        programs[key].run(call.tensors)
