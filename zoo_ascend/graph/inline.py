"""Record a `with pypto.function(...)` block.

A block is no function that a child process could call, so PyPTO traces it in this one.
"""

import ctypes
import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from math import prod
from typing import Any
from unittest.mock import patch

import pypto
import torch

from zoo_ascend.graph import recovery
from zoo_ascend.graph.adapter import notes, process
from zoo_ascend.graph.dtypes import torch_dtype
from zoo_ascend.graph.ir import Graph
from zoo_ascend.graph.parse import named_slots, parse_graph
from zoo_core.errors import ZooError
from zoo_core.host.cache import scratch_dir


class Recording:
    graph: Graph

    def __init__(self, name: str, args: Sequence[object], file: str, line: int) -> None:
        self.name, self.source, self._file, self._line = name, f"{file}:{line}", file, line
        self._tensors = [arg for arg in args if isinstance(arg, pypto.Tensor)]
        names: list[str] = []
        for index, tensor in enumerate(self._tensors):
            if not tensor.name or tensor.name in names:  # the graph refers to them by name
                tensor.name = f"{tensor.name or 'argument'}_{index}"
            names.append(tensor.name)
        self._names = tuple(names)
        # The stand-in card only labels its own tensors as NZ, but a script rearranges the host's.
        on_host = [t for t in self._tensors if getattr(t.device, "type", "cpu") == "cpu"]
        self._in_nz = [t.name for t in on_host if t.format == pypto.TileOpFormat.TILEOP_NZ]
        # The block may rebind a tensor, so these are noted first.
        self._dtypes = [torch_dtype(int(tensor.dtype)) for tensor in self._tensors]
        self._shapes = [
            [size if isinstance(size, int) else -1 for size in tensor.shape]
            for tensor in self._tensors
        ]

    def block(self, function: Callable[..., Any]) -> Any:
        """PyPTO's own `function`, for this block."""
        return function(self.name, *self._tensors)

    @contextmanager
    def of(self, function: Callable[..., Any]) -> Iterator[Any]:
        """Enter PyPTO's own `function`, and keep the graph once the block has ended."""
        with _tracing():
            process.enter_line(self._file, self._line)
            with self.block(function) as recorder:
                process.leave_line()
                yield recorder
            program = json.loads((process.output_folder() / "program.json").read_bytes())
            recovery.restore(program, process.text_dump())
            settings = notes.take_settings()
        slots = {index: index for index in range(len(self._names))}  # `_tracing` reset the count
        if process.SINCE_0_2_1:  # which numbers tensors as they are made
            slots = named_slots(program, self._names)
        graph = parse_graph(program, self.name, self.source, self._names, slots)
        self.graph = replace(graph, settings=settings)

    @property
    def dynamic_axes(self) -> list[set[int]]:
        return [{axis for axis, size in enumerate(shape) if size < 0} for shape in self._shapes]

    def arguments(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """A card gets only addresses, so the declared shapes are the ones that count."""
        kernel = f"kernel {self.name} ({self.source})"
        if len(tensors) != len(self._names):
            raise ZooError(f"{kernel} takes {len(self._names)} tensors, not {len(tensors)}")
        if self._in_nz:
            raise ZooError(f"emu cannot read the NZ layout of {self._in_nz[0]}, in {kernel}")
        arguments = []
        for name, dtype, shape, tensor in zip(
            self._names, self._dtypes, self._shapes, tensors, strict=True
        ):
            if tensor.dtype != dtype:
                raise ZooError(f"argument {name} of {kernel} must be {dtype}, not {tensor.dtype}")
            if -1 not in shape and tensor.numel() < prod(shape):
                raise ZooError(
                    f"argument {name} of {kernel} must have shape {shape}, not {list(tensor.shape)}"
                )
            arguments.append(tensor if -1 in shape else tensor.view(-1)[: prod(shape)].view(shape))
        return arguments


def tensor_behind(tensor: pypto.Tensor) -> torch.Tensor:
    """The memory of the torch tensor that `pypto.from_torch` was given."""
    if not isinstance(tensor, pypto.Tensor) or tensor.data_ptr is None:
        raise ZooError("a launch takes tensors that pypto.from_torch made")
    dtype, shape = torch_dtype(int(tensor.dtype)), tensor.ori_shape or [1]
    if not prod(shape):
        return torch.empty(shape, dtype=dtype)
    memory = (ctypes.c_byte * (prod(shape) * dtype.itemsize)).from_address(tensor.data_ptr)
    return torch.frombuffer(memory, dtype=dtype).view(shape)


@contextmanager
def _tracing() -> Iterator[None]:
    """Have PyPTO stop at the tensor graph, and leave the process as it was."""
    stage = pypto.get_host_options()["compile_stage"]
    verifying = pypto.get_verify_options()["enable_pass_verify"]
    with scratch_dir() as folder, patch.dict(os.environ):
        os.environ["TILE_FWK_OUTPUT_DIR"] = str(folder)
        process.forget_program()
        notes.annotate_ops()
        pypto.set_host_options(compile_stage=pypto.CompStage.TENSOR_GRAPH)
        pypto.set_verify_options(enable_pass_verify=False)
        try:
            yield
        finally:
            process.abandon_trace()
            pypto.set_host_options(compile_stage=pypto.CompStage(stage))
            pypto.set_verify_options(enable_pass_verify=verifying)
