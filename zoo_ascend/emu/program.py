"""A graph, compiled to Python, and its faults traced back to the kernel's source."""

import traceback
from collections.abc import Callable, Sequence
from contextlib import nullcontext

import torch

from zoo_ascend.emu import taint
from zoo_ascend.emu.aliases import with_shared_memory
from zoo_ascend.emu.codegen import Generator
from zoo_ascend.emu.liveness import pruned
from zoo_ascend.emu.memory import KernelFault
from zoo_ascend.graph.findings import refusal
from zoo_ascend.graph.ir import Graph
from zoo_ascend.graph.rules import enforce_rules
from zoo_core.errors import Finding, first_line

_FILENAME = "<emu>"
_AS_IT_IS = nullcontext()

OnStore = Callable[[int, torch.Tensor | None], None]


class Program:
    def __init__(self, graph: Graph, checked: bool, lenient: bool = False) -> None:
        """`lenient` lets by, with at most a warning, the slips that a card is known to forgive."""
        self.lenient = lenient
        if checked:
            enforce_rules(graph)
        self.traced = graph
        self.graph = pruned(with_shared_memory(graph))
        generator = Generator(self.graph, checked, lenient)
        self._guards = generator.guards
        self._locations = generator.locations
        namespace = dict(generator.namespace)
        exec(compile("\n".join(generator.lines), _FILENAME, "exec"), namespace)
        self._function = namespace["kernel"]

    def run(self, tensors: Sequence[torch.Tensor], stored: OnStore = lambda *_: None) -> None:
        """With checks on, `stored` gets each argument's index and the part just written."""
        try:
            with _AS_IT_IS if torch.is_inference_mode_enabled() else torch.inference_mode():
                self._function(stored, *tensors)
        except (KernelFault, RuntimeError, IndexError, ValueError, ZeroDivisionError) as error:
            frames = traceback.walk_tb(error.__traceback__)
            frame, line = next(pair for pair in frames if pair[0].f_code.co_filename == _FILENAME)
            if isinstance(error, taint.Tainted):
                finding = taint.origin(self.graph, self._guards[line], frame.f_locals)
            else:
                remedy = error.remedy if isinstance(error, KernelFault) else ""
                finding = Finding("fault", self._locations[line - 1], first_line(error), remedy)
            raise refusal(f"kernel {self.graph.name},", [finding]) from error
