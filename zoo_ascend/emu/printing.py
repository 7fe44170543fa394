"""`pypto.pass_verify_print` and `pass_verify_save`, which show a tile from inside a kernel."""

import csv
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from zoo_ascend.emu.memory import KernelFault
from zoo_ascend.graph.dtypes import dtype_code
from zoo_ascend.graph.ir import Op, symbols_in

Indices = dict[str, int]  # of the loops around the op, outermost first


def printer(op: Op, loops: Sequence[str]) -> Callable[..., None]:
    """The function that runs `op`. It takes the loops' indices, the scalars and the tiles."""
    show = _save if "fname" in op.attrs else _print
    names = [*map(_plain, loops)]
    return lambda indices, *values: show(op, dict(zip(names, indices, strict=True)), *values)


def _plain(index: str) -> str:
    """CANN 9.2 puts a prefix before a loop's `idx_name`."""
    return re.sub(r"^loop_idx_(?=\D)", "", index)


def _filled(op: Op, scalars: Sequence[int], tiles: Sequence[Tensor] = ()) -> str:
    values = {"{S}": map(int, scalars), "{T}": iter(tiles)}
    return re.sub(r"\{[ST]\}", lambda mark: str(next(values[mark[0]], mark[0])), op.attrs["text"])


def _print(op: Op, indices: Indices, scalars: Sequence[int], tiles: Sequence[Tensor]) -> None:
    loops = ", ".join(f"{name}={index}" for name, index in indices.items())
    place = f"{op.location} [{loops}]" if loops else op.location
    print(f"{place}: {_filled(op, scalars, tiles)}")


def _save(op: Op, indices: Indices, scalars: Sequence[int], tiles: Sequence[Tensor]) -> None:
    """PyPTO's two files. The name gains each index that it lacks, so no iteration's are lost."""
    named = {_plain(name) for scalar in op.attrs["scalars"] for name in symbols_in(scalar)}
    name = _filled(op, scalars) + "".join(f"_{i}" for n, i in indices.items() if n not in named)
    stem = Path(os.environ.get("TILE_FWK_OUTPUT_DIR") or "output", "tensor", name)
    (tile,) = tiles
    facts = {
        "key": "value",
        "dtype": dtype_code(tile.dtype),
        "shape": "x".join(map(str, tile.shape)),
        "element_count": tile.numel(),
    }
    try:
        stem.parent.mkdir(parents=True, exist_ok=True)
        data = tile.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)
        Path(f"{stem}.data").write_bytes(data.numpy().tobytes())
        with Path(f"{stem}.csv").open("w", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows([*facts.items(), *indices.items()])
    except OSError as error:
        raise KernelFault(f"cannot save {stem}.data: {error.strerror}") from error
