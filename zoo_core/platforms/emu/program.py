"""A graph, compiled to Python, and its faults traced back to the kernel's source."""

import traceback
from collections.abc import Sequence

import torch

from zoo_core.errors import KernelError, first_line
from zoo_core.graph.ir import Graph
from zoo_core.platforms.emu.codegen import Generator
from zoo_core.platforms.emu.memory import KernelFault

_FILENAME = "<emu>"


class Program:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        generator = Generator(graph)
        self._locations = generator.locations
        namespace = dict(generator.namespace)
        exec(compile("\n".join(generator.lines), _FILENAME, "exec"), namespace)
        self._function = namespace["kernel"]

    def run(self, tensors: Sequence[torch.Tensor]) -> None:
        try:
            with torch.inference_mode():
                self._function(*tensors)
        except (KernelFault, RuntimeError, IndexError, ValueError, ZeroDivisionError) as error:
            frames = traceback.extract_tb(error.__traceback__)
            line = next(frame.lineno for frame in frames if frame.filename == _FILENAME) or 1
            location = self._locations[line - 1]
            raise KernelError(
                f"kernel {self.graph.name}, {location}: {first_line(error)}"
            ) from error
