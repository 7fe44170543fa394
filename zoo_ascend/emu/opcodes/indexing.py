"""Gathers, scatters and sorts. An index out of range is a fault."""

import torch
from torch import Tensor

from zoo_ascend.emu.memory import KernelFault, fit
from zoo_ascend.emu.opcodes.table import Function, opcode, scalar_of
from zoo_ascend.graph.ir import Op


def _checked(indices: Tensor, size: int) -> Tensor:
    if count := indices.numel():
        ends = [indices.item()] if count == 1 else [int(end) for end in torch.aminmax(indices)]
        lowest, highest = ends[0], ends[-1]
        if lowest < 0 or highest >= size:
            raise KernelFault(
                f"index {lowest if lowest < 0 else highest} is outside 0..{size - 1}",
                "A card does not check indices. Clip them, and pad a ragged tile with valid ones.",
            )
    return indices.long()


@opcode("GATHER")
def _index_select(op: Op) -> Function:
    axis = op.attrs["axis"] % len(op.inputs[0].shape)

    def run(table: Tensor, indices: Tensor) -> Tensor:
        rows = table.index_select(axis, _checked(indices, table.shape[axis]).flatten())
        return torch.unflatten(rows, axis, indices.shape)

    return run


@opcode("GATHER_IN_UB", "GATHER_IN_L1")
def _paged_gather(op: Op) -> Function:
    page_size = op.attrs.get("blocksize") or op.attrs["block_size"]

    def run(cache: Tensor, positions: Tensor, block_table: Tensor) -> Tensor:
        places = _checked(positions, block_table.shape[1] * page_size)[0]
        rows = block_table[0, places // page_size] * page_size + places % page_size
        return cache.index_select(0, _checked(rows, len(cache)))

    return run


@opcode("GATHER_ELEMENT")
def _gather(op: Op) -> Function:
    axis = op.attrs["axis"]
    return lambda x, indices: x.gather(axis, _checked(indices, x.shape[axis]))


@opcode("INDEX_OUTCAST")
def _scatter_rows(op: Op) -> Function:
    def run(rows: Tensor, indices: Tensor, target: Tensor) -> Tensor:
        flat = target if target.dim() == 2 else target.view(-1, target.shape[-1])
        rows = fit(rows.flatten(0, -2), (indices.numel(), flat.shape[1]))
        flat.index_put_((_checked(indices, flat.shape[0]).flatten(),), rows)
        return target

    return run


@opcode("TOPK")
def _top_k(op: Op) -> Function:
    count, axis, largest = op.attrs["kvalue"], op.attrs["axis"], bool(op.attrs["order"])

    def run(x: Tensor) -> tuple[Tensor, Tensor]:
        values, indices = x.topk(count, axis, largest)
        return values, indices.int()

    return run


@opcode("SORTUB")
def _sort(op: Op) -> Function:
    def run(x: Tensor) -> tuple[Tensor, Tensor]:
        values, indices = x.sort(
            dim=op.attrs["axis"], descending=bool(op.attrs["order"]), stable=True
        )
        return values, indices.int()

    return run


@opcode("ONEHOT")
def _one_hot(op: Op) -> Function:
    classes, dtype = op.attrs["numClasses"], op.outputs[0].dtype
    return lambda x: torch.nn.functional.one_hot(_checked(x, classes), classes).to(dtype)


@opcode("SCATTER", "SCATTER_ELEMENT")
def _scatter(op: Op) -> Function:
    axis, reduction = op.attrs["axis"], [None, "sum", "prod"][op.attrs["scatter_mode"]]

    def run(x: Tensor, indices: Tensor, source: Tensor | None = None) -> Tensor:
        places = _checked(indices, x.shape[axis])
        source = x.new_full(places.shape, scalar_of(op)) if source is None else source
        if reduction:
            return x.scatter_reduce(axis, places, source, reduction)
        return x.scatter(axis, places, source)

    return run


@opcode("INDEX_ADD", "INDEX_ADD_UB")
def _index_add(op: Op) -> Function:
    axis, alpha = op.attrs["axis"], scalar_of(op)
    return lambda x, rows, at: x.index_add(axis, _checked(at, x.shape[axis]), rows, alpha=alpha)


@opcode("INDEX_PUT")
def _index_put(op: Op) -> Function:
    def run(x: Tensor, values: Tensor, *indices: Tensor) -> Tensor:
        places = tuple(_checked(at, size) for at, size in zip(indices, x.shape, strict=False))
        return x.index_put(places, values, op.attrs["accumulate"])

    return run
