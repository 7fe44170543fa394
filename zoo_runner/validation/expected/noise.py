"""Let the limits know the noise: transformers' own error, on the same input, in the same dtype."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from zoo_core.host import progress
from zoo_core.reference import Reference
from zoo_core.reference.conditions import Conditions, Place, under
from zoo_runner.validation.report import Check

# In FP32 the reference rounds as much as we do, so the distance has two errors in it.
MULTIPLES = {torch.bfloat16: 2.0, torch.float32: 4.0}
LOOSEST_RELATIVE_LIMIT = 0.5  # past this, an output of zeros would be close to passing
_ROUNDING_REACHES = 2  # times the limit that the noise gives


class Noise:
    """Reruns the reference only when a check is past its fixed limit, and then only once.

    BF16's noise is that run's distance from FP32. FP32's is its distance from FP64.
    """

    def __init__(
        self, run: Callable[[], Reference], reference: Reference, dtype: torch.dtype
    ) -> None:
        self._run, self._reference, self._multiple = run, reference, MULTIPLES[dtype]
        self._dtype = torch.float64 if dtype == torch.float32 else dtype

    @cached_property
    def stage_by_stage(self) -> Reference | None:
        """With each stage fed the reference's input, as ours are."""

        def feed(place: Place, _: Tensor) -> Tensor:
            reference = self._reference.draft if place.draft else self._reference
            assert reference
            return reference.input_of(place.layer, place.stage)[place.rows]

        return self._rerun(Conditions(self._dtype, feed))

    @cached_property
    def end_to_end(self) -> Reference | None:
        return self._rerun(Conditions(self._dtype))

    def _rerun(self, conditions: Conditions) -> Reference | None:
        progress.status("Measuring transformers' own error")
        with under(conditions):
            rerun = self._run()
        return rerun if conditions.honoured else None

    def allowing(self, check: Check, noise: float, loosest: float) -> Check:
        """The check, with a limit that allows for that much noise."""
        assert check.limit is not None
        if not math.isfinite(noise):
            return check
        allowed = self._multiple * noise
        check = replace(check, noise=noise, limit=max(check.limit, min(allowed, loosest)))
        if check.passed:
            return check
        rounding = check.error <= _ROUNDING_REACHES * allowed
        return replace(check, looks_like="rounding" if rounding else "logic")
