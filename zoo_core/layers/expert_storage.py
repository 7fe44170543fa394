"""How a checkpoint stores a layer's experts, and how a rank's are loaded."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Literal, cast

import torch
from torch import Tensor

from zoo_core.layers.declarations import joined
from zoo_core.layers.projection import bias_name
from zoo_core.layers.quant_methods import Matrix, MatrixWeight, QuantMethod
from zoo_core.plugin import Checkpoint, Spec, Stored

Role = Literal["gate", "up", "down"]


@dataclass(frozen=True)
class FusedExperts:
    """Experts that are stored in two tensors: `gate_up_proj` [experts, 2 * inner, width], and
    `down_proj` [experts, width, inner]. Any biases are `gate_up_proj_bias` and `down_proj_bias`.

    For a format of your own, override `layout` and `read`.
    """

    transposed: bool = False
    """Whether each expert's matrix is stored as [inputs, outputs]."""
    interleaved: bool = False
    """Whether the gate has the even outputs. If not, it has the first half."""

    def layout(self, name: str, stack: Stored) -> Mapping[str, Stored]:
        """The checkpoint's tensors for the stack `name`, which is [experts, outputs, inputs]."""
        experts, outputs, inputs = stack.shape
        return {
            name: replace(stack, shape=(experts, inputs, outputs)) if self.transposed else stack
        }

    def read(self, checkpoint: Checkpoint, name: str, expert: int, rows: slice) -> Tensor:
        """These rows of one expert's matrix [outputs, inputs], in any type of float."""
        stored = checkpoint.entry(name, expert)
        return (stored.T if self.transposed else stored)[rows]


@dataclass(frozen=True)
class ExpertMatrices:
    """One projection of every expert: its shape, and each expert's name and method for it."""

    role: Role
    stored: Stored
    names: Sequence[str]
    methods: Sequence[QuantMethod]
    banks: Sequence[range]
    """This rank's experts, in runs that each fit one tensor."""
    lazy: bool
    """Whether they are too large to hold while a checkpoint is streamed."""
    bias: bool
    fused: FusedExperts | None

    def runs(self) -> Iterator[range]:
        """The banks, cut wherever the method changes."""
        for bank in self.banks:
            for _, alike in groupby(bank, self.methods.__getitem__):
                experts = list(alike)
                yield range(experts[0], experts[-1] + 1)

    def layout(self, prefix: str, expert: int) -> dict[str, Stored]:
        """The tensors that hold one expert's matrix and bias."""
        outputs, inputs = self.stored.shape
        if self.fused:
            name, stacked = self._fused_name(prefix), 1 if self.role == "down" else 2
            shape: tuple[int, ...] = len(self.names), stacked * outputs
            layout = self.fused.layout(name, Stored(shape=(*shape, inputs), std=self.stored.std))
            bias = f"{name}_bias"
        else:
            name, shape = joined(prefix, self.names[expert]), (outputs,)
            layout, bias = self.methods[expert].layout(name, self.stored), bias_name(name)
        return {**layout, bias: Stored(shape=shape, std=0.3)} if self.bias else {**layout}

    def weight(self, run: range, spec: Spec) -> Matrix | Callable[[range], Matrix]:
        """The declaration of a run's stack. If it is read lazily, `forward` gets a function."""
        method = self.methods[run.start]
        dtype = method.read_dtype(spec)

        def read(checkpoint: Checkpoint, prefix: str, experts: range = run) -> Matrix:
            if self.fused:
                return method.process(self._read_fused(checkpoint, prefix, experts, dtype))
            names = [joined(prefix, self.names[expert]) for expert in experts]
            stack = method.read(checkpoint, names, dtype)
            if self.bias and stack.bias is None:
                biases = [checkpoint.read(bias_name(name), torch.float32) for name in names]
                stack = stack._replace(bias=torch.cat(biases)[None])
            return method.process(stack)

        return cast(Matrix, MatrixWeight({}, read, self.lazy))

    def _fused_name(self, prefix: str) -> str:
        return joined(prefix, "down_proj" if self.role == "down" else "gate_up_proj")

    def _read_fused(
        self, checkpoint: Checkpoint, prefix: str, experts: range, dtype: torch.dtype
    ) -> Matrix:
        assert self.fused
        name, height, half = self._fused_name(prefix), self.stored.shape[0], int(self.role == "up")
        rows = slice(half * height, (half + 1) * height)
        if self.fused.interleaved and self.role != "down":
            rows = slice(half, None, 2)
        values = torch.cat([self.fused.read(checkpoint, name, n, rows).to(dtype) for n in experts])
        if not self.bias:
            return Matrix(values)
        biases = [checkpoint.entry(f"{name}_bias", expert)[rows] for expert in experts]
        return Matrix(values, bias=torch.cat(biases).float()[None])
