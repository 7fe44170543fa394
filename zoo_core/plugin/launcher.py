"""What a runner launches kernels with."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from torch import Tensor

from zoo_core.plugin.step import Step


class Launcher(Protocol):
    """A model's kernels, bound to a platform."""

    def __call__(self, name: str, *tensors: Tensor, **options: object) -> Any:
        """Launch a kernel. Tensor parameters left out at the end are outputs, and are returned.

        An output's dynamic axis gets as many rows as the first tensor has. A `tile_rows`
        parameter is filled in to suit that number.
        """

    def stage(self, name: str) -> AbstractContextManager[None]:
        """Within it, launches of `op` kernels may be held back, and fused into one.

        Any torch call but a view, on a tensor that they write, ends the fused launch early.
        """

    def selected(self, name: str, indices: Tensor) -> None:
        """Report a discrete choice, [rows, count], before any kernel uses it.

        A validation judges it against the reference's selection of that name, and may overwrite it.
        """

    def added(self, branch: Tensor) -> None:
        """Report what a stage adds, if that is not just its output less its input."""

    def received(self, step: Step, name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """What an earlier layer put in `step.handed`: a row for each token, alike on every rank.

        A stage that runs alone gets zeros instead, which a validation fills from the reference.
        """

    def blank(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Memory on the device, for a kernel to write."""

    def place(self, tensor: Tensor) -> Tensor:
        """The tensor on the device."""
