"""Kernels whose times on a real 910B were published, with meta tensors for arguments."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch

from zoo_ascend.graph.call import Call

# isort: split
import pypto

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
OVER_SILICON = (0.70, 1.10)
"""The least and the most of simulated over published time, in benchmarks/silicon.py's rows."""


@dataclass(frozen=True)
class Published:
    title: str
    microseconds: float
    call: Call
    covers: Literal["launch", "tasks"] = "tasks"
    """Whether the published time is the whole launch's, or runs from its first task to its last."""


def published_kernels() -> Iterator[Published]:
    yield Published("6144^3 FP16 matmul", 1600, _square_matmul(6144, 768, 1024, F16))
    yield Published("1536^3 FP16 matmul", 38.8, _square_matmul(1536, 1536, 1536, F32))
    yield Published("221,184 x 64 x 64 matmul", 40, _tall_matmul())
    yield next(fitted_kernels())


def fitted_kernels() -> Iterator[Published]:
    """The only kernels that constants were fitted to, from BobbyWeng/cannbot-ascendc-vs-pypto."""
    for batch, time in {1: 51.1, 8: 58.4, 16: 78.1, 32: 98.9, 64: 155.3}.items():
        yield Published(f"ReLU of {3072 * batch:,} x 32", time, _relu(3072 * batch), "launch")
    for batch, time in {1: 45.3, 8: 52.2, 16: 58.8, 32: 70.3, 64: 87.0}.items():
        yield Published(f"Add of {256 * batch:,} x 384", time, _add(256 * batch), "launch")


def _meta(dtype: torch.dtype, *shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _call_of(compute: Callable[..., None], *tensors: torch.Tensor) -> Call:
    @pypto.frontend.jit()  # type: ignore[untyped-decorator]
    def kernel(a: pypto.Tensor(), b: pypto.Tensor(), out: pypto.Tensor()):  # type: ignore
        compute(a, b, out)

    return Call.bind(kernel, *tensors)


def _square_matmul(size: int, rows: int, columns: int, result: torch.dtype) -> Call:
    def compute(a: Any, b: Any, out: Any) -> None:
        for row in pypto.loop(0, size, rows):
            for column in pypto.loop(0, size, columns):
                pypto.set_cube_tile_shapes([128, 128], [64, 256], [256, 256])
                left = pypto.view(a, [rows, size], [row, 0])
                right = pypto.view(b, [size, columns], [0, column])
                pypto.assemble(pypto.matmul(left, right, out.dtype), [row, column], out)

    return _call_of(compute, *[_meta(F16, size, size)] * 2, _meta(result, size, size))


def _tall_matmul() -> Call:
    def compute(a: Any, b: Any, out: Any) -> None:
        pypto.set_pass_options(cube_l1_reuse_setting={-1: 9})
        pypto.set_cube_tile_shapes([512, 512], [64, 64], [64, 64])
        pypto.assemble(pypto.matmul(a, b, pypto.DT_BF16), [0, 0], out)

    return _call_of(
        compute, _meta(BF16, 221_184, 64), _meta(BF16, 64, 64), _meta(BF16, 221_184, 64)
    )


def _relu(rows: int) -> Call:
    def compute(a: Any, _: Any, out: Any) -> None:
        pypto.set_vec_tile_shapes(1024, 2048)
        pypto.assemble(pypto.relu(a), [0, 0], out)

    return _call_of(compute, *(_meta(F16, rows, 32) for _ in range(3)))


def _add(rows: int) -> Call:
    def compute(a: Any, b: Any, out: Any) -> None:
        pypto.set_vec_tile_shapes(128, 1024)
        pypto.assemble(a + b, [0, 0], out)

    return _call_of(compute, *(_meta(F16, rows, 384) for _ in range(3)))
