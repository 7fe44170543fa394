"""Checks take a NaN for a sign of padding, but a script may test NaN and infinity on purpose."""

from collections.abc import Sequence

from torch import Tensor

from zoo_ascend.emu.outputs import read_arguments, run_checking_outputs
from zoo_ascend.emu.program import Program
from zoo_ascend.emu.taint import Tainted
from zoo_ascend.stand_in.memory import given_special_values
from zoo_core.errors import KernelError


def run_allowing_special_values(program: Program, tensors: Sequence[Tensor]) -> None:
    """If the checks pass with ordinary values in their place, the NaN came from the script."""
    try:
        run_checking_outputs(program, tensors)
    except KernelError as error:
        ordinary = isinstance(error.__cause__, Tainted) and _with_ordinary_values(program, tensors)
        if not ordinary:
            raise
        run_checking_outputs(program, ordinary)
        Program(program.traced, checked=False, lenient=True).run(tensors)


def _with_ordinary_values(program: Program, tensors: Sequence[Tensor]) -> list[Tensor] | None:
    """None if it read no special value, or if the run that stopped has changed what it reads."""
    read = read_arguments(program.graph)
    written = {tensors[index].data_ptr() for index in program.graph.written_arguments()}
    if any(tensors[index].data_ptr() in written for index in read):
        return None
    special = {index: given_special_values(tensors[index]) for index in read}
    special = {index: mask for index, mask in special.items() if mask.any()}
    ordinary = [t.masked_fill(special[i], 1) if i in special else t for i, t in enumerate(tensors)]
    return ordinary if special else None
