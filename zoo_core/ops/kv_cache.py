"""Reading and writing caches. A paged one has a row a token, in pages of `PAGE_SIZE` rows."""

import pypto
import torch
from pypto import DT_INT32, DYNAMIC
from torch import Tensor

from zoo_core.ops.definition import Arguments, Op, op
from zoo_core.ops.tiles import (
    VECTOR_ROWS,
    Index,
    Tile,
    pypto_dtype,
    round_up,
    set_vector_tile,
    unrolled,
    whole_rows,
)
from zoo_core.plugin.step import PAGE_SIZE, pages_for

__all__ = ["gather_rows", "naive_gather", "read_pages", "store_rows", "write_rows"]

_COPY_TILE_BYTES = 72 * 1024
_TALL_SCATTER_WIDTH = 1024  # 16 rows of it in FP32 are a third of the vector buffer


def write_rows(cache: Tile, slots: Tile, first: Index, rows: Tile) -> None:
    """Store a tile of rows at `slots[0, first:]`."""
    count, width = rows.shape
    # A scatter cannot split its rows, and its tasks wait on each other, so they are tall.
    tall = width <= _TALL_SCATTER_WIDTH
    set_vector_tile([VECTOR_ROWS if tall else 1, width], VECTOR_ROWS * _TALL_SCATTER_WIDTH)
    stored = pypto.cast(rows, cache.dtype)
    pypto.set_vec_tile_shapes(VECTOR_ROWS if tall else 8, round_up(width, 16))
    cache.move(pypto.scatter_update(cache, -2, pypto.view(slots, [1, count], [0, first]), stored))


def read_pages(
    cache: Tile,
    block_table: Tile,
    sequence: Index,
    start: Index,
    length: Index,
    shape: list[int],
    column: Index = 0,
    page_rows: int = PAGE_SIZE,
) -> Tile:
    """A tile of a sequence's cache from its row `start`, a page edge. `length` rows are valid."""
    rows, width = shape
    set_vector_tile([page_rows, width], page_rows * max(width, 16))
    last_page = (start + length - 1) // page_rows
    tile = pypto.tensor(shape, cache.dtype, "pages")
    for offset in range(0, rows, page_rows):
        page = block_table[sequence, (start // page_rows + offset // page_rows).min(last_page)]
        filled = (length - offset).max(0).min(page_rows)
        tile[offset : offset + page_rows, 0:] = pypto.view(
            cache, [page_rows, width], [page * page_rows, column], valid_shape=[filled, width]
        )
    return pypto.view(tile, shape, [0, 0], valid_shape=[length, width])


def gather_rows(
    cache: Tile,
    block_table: Tile,
    sequence: Index,
    positions: Tile,
    context_limit: int,
    page_rows: int = PAGE_SIZE,
) -> Tile:
    """The cache's rows at a sequence's positions [1, n], and no others.

    To survive lowering, all n must be valid, and the cache's height annotated as static.
    """
    # It is only copied, so the tile can be as large as still leaves room for a second.
    set_vector_tile(
        [positions.shape[1], cache.shape[1]], _COPY_TILE_BYTES // pypto.bytes_of(cache.dtype)
    )
    pages = pypto.view(block_table, [1, pages_for(context_limit)], [sequence, 0])
    return pypto.experimental.gather_in_ub(cache, positions, pages, page_rows, -2)


def naive_gather(
    cache: Tensor, pages: Tensor, positions: Tensor, page_rows: int = PAGE_SIZE
) -> Tensor:
    """For naive versions: the rows at a sequence's positions in FP32, given its pages."""
    return cache[pages[positions // page_rows] * page_rows + positions % page_rows].float()


@op
def store_rows(width: int, dtype: torch.dtype, copies: int = 1) -> Op:
    """rows [tokens, width], moves [moves, 1 + copies], ring [any, width].

    Each move is a row, and the rows of the ring to copy it to.
    """
    element = pypto_dtype(dtype)

    def emit(
        rows: pypto.Tensor([DYNAMIC, width], element),
        moves: pypto.Tensor([DYNAMIC, 1 + copies], DT_INT32),
        ring: pypto.Tensor([DYNAMIC, width], element),
    ):
        for move in unrolled(moves.shape[0]):
            for copy in range(copies):
                set_vector_tile([1, width])
                ring[moves[move, 1 + copy] :, 0:] = whole_rows(rows, moves[move, 0], 1)

    def naive(a: Arguments) -> None:
        a.ring[a.moves[:, 1:]] = a.rows[a.moves[:, :1]]

    return Op(emit, naive)
