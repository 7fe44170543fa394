"""Small kernels for the cases in which `emu` had to guess what a card does.

In each, PyPTO's docs disagree with its interpreter, its compiler or its makers' own models.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from zoo_ascend.graph.call import Call
from zoo_ascend.platform import poison

# isort: split
import pypto

_Compute = Callable[..., Any]


def hardware_probes() -> Iterator[tuple[str, Call]]:
    """The most consequential first. Each must give exactly what it gives on `emu`."""
    generator = torch.Generator().manual_seed(0)

    def shuffled(rows: int, columns: int) -> torch.Tensor:
        """Distinct whole numbers, so there is no tie and no rounding."""
        return torch.rand(rows, columns, generator=generator).argsort().float()

    cache, positions = shuffled(64, 128).bfloat16(), shuffled(1, 64)[:, :16].int()
    pages = shuffled(1, 8).int()
    yield "gather_in_ub of BF16", _call(_gather, (16, 128), cache.dtype, cache, positions, pages)
    wide, scores = shuffled(8, 4096) % 64, shuffled(1, 8192)
    yield "a reduction's tile over 64 KB", _call(_row_sums, (8, 1), wide.dtype, wide)
    yield "a top-k's tile over 22 KB", _call(_top_k, (1, 8), torch.int32, scores)
    quarters = (torch.arange(256.0).view(8, 32) - 128) * 1.25
    for name, compute, dtype in [
        ("the default cast to an integer", _default_cast, torch.int32),
        ("CAST_ROUND of a tie", _rounding_cast, torch.int32),
        ("a saturating cast to INT8", _saturating_cast, torch.int8),
    ]:
        yield name, _call(compute, (8, 32), dtype, quarters)
    number = torch.tensor([7], dtype=torch.int32)
    yield "full with a symbolic scalar", _call(_full, (8, 32), torch.int32, number)


def _gather(cache: Any, positions: Any, pages: Any) -> Any:
    pypto.set_vec_tile_shapes(16, 128)
    return pypto.experimental.gather_in_ub(cache, positions, pages, 8, -2)


def _row_sums(x: Any, *_: Any) -> Any:
    pypto.set_vec_tile_shapes(5, 4096)
    return pypto.sum(x, -1, True)


def _top_k(x: Any, *_: Any) -> Any:
    pypto.set_vec_tile_shapes(1, 8192)
    return pypto.topk(x, 8, -1, True)[1]


def _default_cast(x: Any, *_: Any) -> Any:
    return pypto.cast(x, pypto.DT_INT32)


def _rounding_cast(x: Any, *_: Any) -> Any:
    return pypto.cast(x, pypto.DT_INT32, pypto.CastMode.CAST_ROUND)


def _saturating_cast(x: Any, *_: Any) -> Any:
    half = pypto.cast(x, pypto.DT_FP16)
    return pypto.cast(
        half, pypto.DT_INT8, pypto.CastMode.CAST_RINT, satmode=pypto.SaturationMode.ON
    )


def _full(number: Any, *_: Any) -> Any:
    return pypto.full([8, 32], number[0], pypto.DT_INT32)


def _call(
    compute: _Compute, shape: tuple[int, int], dtype: torch.dtype, *inputs: torch.Tensor
) -> Call:
    @pypto.frontend.jit()  # type: ignore[untyped-decorator]
    def probe(a: pypto.Tensor(), b: pypto.Tensor(), c: pypto.Tensor(), out: pypto.Tensor()):  # type: ignore
        for _ in pypto.loop(1):
            pypto.set_vec_tile_shapes(8, 32)
            pypto.assemble(compute(a, b, c), [0, 0], out)

    unused = [torch.zeros(8) for _ in range(3 - len(inputs))]
    return Call.bind(probe, *inputs, *unused, torch.full(shape, poison(dtype), dtype=dtype))
