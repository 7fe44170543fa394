"""What is tried on the card, and how each result is judged."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from zoo_ascend.calibration import Published, published_kernels
from zoo_ascend.graph.call import Call
from zoo_ascend.hardware_probes import hardware_probes
from zoo_ascend.npu import STAND_IN, Npu
from zoo_ascend.platform import poison
from zoo_ascend.platforms import Emu
from zoo_core.ops import chip
from zoo_runner.profiling.kernels import profile_kernel
from zoo_runner.validation.judging import metrics
from zoo_runner.validation.self_test.finding import ROUNDED_LIMIT, Finding, Group, Probe
from zoo_runner.validation.self_test.launches import copied, first_launches, one_model_a_plugin
from zoo_runner.validation.self_test.repeating import repeated_steps


def groups() -> dict[str, Group]:
    """In the order in which they run. Each can be pickled."""
    models = {f"the ops of {name}": partial(_ops_of, name) for name in one_model_a_plugin()}
    return {
        "the hardware probes": _hardware_probes,
        "the repeated steps": repeated_steps,
        **models,
        "the calibration kernels": _calibration,
    }


def _hardware_probes() -> Iterator[Probe]:
    return ((name, partial(compare, name, call, exact=True)) for name, call in hardware_probes())


def _ops_of(model: str) -> Iterator[Probe]:
    return ((name, partial(compare, name, call)) for name, call in first_launches(model))


def _calibration() -> Iterator[Probe]:
    return ((kernel.title, partial(_time, kernel)) for kernel in published_kernels())


def compare(name: str, call: Call, card: Npu, exact: bool = False) -> Finding:
    expected, ours = copied(call, Emu()), copied(call, card)
    Emu().run(expected)
    card.run(ours, checks=True)
    narrow = any(tensor.dtype.itemsize < 4 for tensor in call.tensors)
    limit = 0 if exact else ROUNDED_LIMIT if narrow else metrics.LOGIC_LIMIT
    worst = 0.0
    for parameter, on_card, on_emu in zip(
        call.signature.tensors, ours.tensors, expected.tensors, strict=True
    ):
        got, wanted = (t.cpu().double().view(len(t) or 1, -1) for t in (on_card, on_emu))
        # A card may leave anything where the kernel stores nothing, or only padding.
        unwritten = wanted.isnan() | (wanted == poison(on_emu.dtype)) & (on_emu.itemsize > 1)
        got[unwritten] = wanted[unwritten] = 0
        if on_emu.is_floating_point():
            errors = metrics.relative_l2(got, wanted)
            wrong, worst = errors > limit, max(worst, float(errors.max()))
        else:  # a code can round the other way, and an index cannot
            wrong = ((got - wanted).abs() > (on_emu.dtype == torch.int8 and not exact)).any(1)
        if wrong.any():
            return Finding(name, "differs", _difference(parameter.name, wrong, got, wanted))
    return Finding(name, "agrees", error=worst)


def _difference(argument: str, wrong: Tensor, got: Tensor, wanted: Tensor) -> str:
    row = int(wrong.nonzero()[0])
    column = int((got[row] - wanted[row]).abs().nan_to_num(torch.inf).argmax())
    return (
        f"{int(wrong.sum())} of {len(wrong)} rows differ. {argument}[{row}, {column}] is "
        f"{got[row, column]:.7g}, and {wanted[row, column]:.7g} on emu."
    )


def _time(kernel: Published, card: Npu) -> Finding:
    cycles = profile_kernel(kernel.title, kernel.call).estimate_cycles
    untimed = Finding(
        kernel.title,
        "not timed",
        detail=None if kernel.covers == "launch" else "the published time leaves out the launch",
        simulated_microseconds=round(cycles / chip.CYCLES_PER_MICROSECOND, 1),
        published_microseconds=kernel.microseconds,
    )
    if card.name == STAND_IN:  # its time would be the emulator's
        return untimed
    return replace(untimed, status="timed", measured_microseconds=card.microseconds(kernel.call))
