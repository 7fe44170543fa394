"""Hold ops to their naive versions, on the arguments of real launches."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from zoo_ascend.graph.call import Call
from zoo_ascend.platforms import Platform, select_platform
from zoo_core.discovery.registry import Registry
from zoo_core.plugin.kernel import Kernel
from zoo_runner.execution.build import Build
from zoo_runner.execution.launcher import BoundKernels
from zoo_runner.execution.network import Network
from zoo_runner.testing.calls import captured_calls
from zoo_runner.testing.checkpoints import synthetic_checkpoint


class _Compared(Platform):
    """Another platform, whose every launch must leave each argument as the naive version does."""

    def __init__(self, platform: Platform) -> None:
        self._platform, self.name, self.device = platform, platform.name, platform.device

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return self.blank(shape, dtype)

    def run(self, call: Call, checks: bool = False) -> None:
        copies = {id(tensor): tensor.cpu().clone() for tensor in call.tensors}  # one can come twice
        expected = [copies[id(tensor)] for tensor in call.tensors]
        assert call.kernel.naive, f"kernel {call.signature.name} has no naive version"
        call.kernel.naive(*expected, **call.options)
        self._platform.run(call, checks)
        # Sums in another order can flip a rounding to BF16: one unit in the last place.
        tolerance = 2**-7 if any(t.dtype == torch.bfloat16 for t in expected) else 1e-4
        for parameter, ours, naive in zip(
            call.signature.tensors, call.tensors, expected, strict=True
        ):
            allowed = tolerance if naive.is_floating_point() else 0
            torch.testing.assert_close(
                ours.cpu(),
                naive,
                rtol=allowed,
                atol=allowed,
                equal_nan=True,  # what neither of them writes
                msg=f"{parameter.name} of op {call.signature.name}: {{}}".format,
            )


def assert_op_agrees(
    kernel: Kernel, *tensors: Tensor, platform: str = "auto", **options: object
) -> Any:
    """Launch an op on CPU tensors, and compare it with its naive version. Returns its outputs."""
    launch = BoundKernels({"op": kernel}, _Compared(select_platform(platform)))
    outputs = launch("op", *map(launch.place, tensors), **options)
    return outputs.cpu() if isinstance(outputs, Tensor) else tuple(t.cpu() for t in outputs)


def assert_ops_agree(
    folder: Path,
    config: Mapping[str, Any],
    lengths: Sequence[int] = (131, 3),
    *,
    platform: str = "auto",
    **build: Any,
) -> None:
    """Run a model in FP32 on synthetic weights, and compare each launch with its naive version.

    The prompts have `lengths`, and must reach every kernel. `build` can name `speculative` and
    `quantization`.
    """
    synthetic_checkpoint(folder, config, speculative=build.get("speculative"))
    plugin, compared = (
        Registry().serving(config["model_type"]),
        _Compared(select_platform(platform)),
    )
    network = Network(plugin, config, Build("float32", **build), compared)
    launched = {name for name, _ in captured_calls(network, folder, lengths)}
    assert not (missed := network.launch.kernels.keys() - launched), f"never launched: {missed}"
