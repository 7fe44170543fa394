"""Launch kernels one by one."""

import torch

from zoo_ascend.platforms import select_platform
from zoo_runner.execution.launcher import BoundKernels


def launcher(kernels, platform):
    """Like a runner's, but it takes and returns CPU tensors."""
    bound = BoundKernels(kernels, select_platform(platform))

    def launch(name, *tensors, **options):
        placed = [bound.place(tensor) for tensor in tensors]
        result = bound(name, *placed, **options)
        for tensor, on_device in zip(tensors, placed, strict=True):
            if tensor is not on_device:
                tensor.copy_(on_device)
        return result.cpu() if torch.is_tensor(result) else tuple(t.cpu() for t in result)

    return launch
