"""What every platform shares: all but the launch."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import psutil
import torch

from zoo_ascend.graph.call import Call
from zoo_core.errors import ZooError
from zoo_core.host.resources import available_memory
from zoo_core.plugin.kernel import Kernel


def poison(dtype: torch.dtype) -> float:
    """A value that spoils whatever is computed from it."""
    if dtype.is_floating_point:
        return torch.nan
    return True if dtype == torch.bool else torch.iinfo(dtype).max


class Platform(ABC):
    name: str
    device = torch.device("cpu")
    is_card = False
    """Whether kernels run on an Ascend card, or its stand-in, in memory that is not the host's."""
    is_dry = False
    """Whether it computes nothing, so that its tensors have only shapes."""

    def launch(self, kernel: Kernel, *args: object, checks: bool = False, **kwargs: object) -> None:
        call = Call.bind(kernel, *args, **kwargs)
        for parameter, tensor in zip(call.signature.tensors, call.tensors, strict=True):
            if tensor.device.type != self.device.type:
                raise ZooError(
                    f"argument {parameter.name} of kernel {call.signature.name} is on "
                    f"{tensor.device}, but platform {self.name} needs it on {self.device}"
                )
        self.run_alone(call, checks)

    def run_alone(self, call: Call, checks: bool) -> None:
        """`run`, outside a model: no launcher has poisoned the outputs, or will look at them."""
        self.run(call, checks)

    @abstractmethod
    def run(self, call: Call, checks: bool = False) -> None:
        """Execute the kernel, which writes its outputs in place.

        With `checks`, look for what would go wrong on the card, as far as the platform can.
        """

    def synchronize(self) -> None:  # noqa: B027
        """Wait for every launch so far, and raise `KernelError` if one of them faulted."""

    @property
    def failure(self) -> str | None:
        """Why no kernel can ever run again in this process, if that is so."""
        return None

    def check_alive(self) -> None:
        """Raise that failure. It does not wait for the device."""
        if self.failure:
            raise ZooError(f"this process can launch no more kernels, since {self.failure}")

    def free_memory(self) -> int:
        """The bytes that new tensors on this platform's device can still take."""
        return available_memory()

    def total_memory(self) -> int:
        return int(psutil.virtual_memory().total)

    def blank(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """Memory for a kernel to write. Poisoned, so that a part left unwritten cannot pass."""
        return torch.full(tuple(shape), poison(dtype), dtype=dtype, device=self.device)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """Memory for a kernel to write, as it comes. On a card, poison costs one more op."""
        return torch.empty(tuple(shape), dtype=dtype, device=self.device)

    def place(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.device).contiguous()

    def keep_constant(self, weights: torch.Tensor) -> None:  # noqa: B027
        """A promise that these will be read many times, and never written."""
