"""The paged cache: a matrix with one row a token, in pages of `PAGE_SIZE` rows."""

import pypto

from zoo_core.ops.tiles import Index, Tile, round_up, set_vector_tile
from zoo_core.step import PAGE_SIZE, pages_for


def write_rows(cache: Tile, slots: Tile, first: Index, rows: Tile) -> None:
    """Store a tile of rows at `slots[0, first:]`."""
    count, width = rows.shape
    set_vector_tile([count, width])
    stored = pypto.cast(rows, cache.dtype)
    pypto.set_vec_tile_shapes(8, round_up(width, 16))  # a scatter cannot split its rows
    cache.move(pypto.scatter_update(cache, -2, pypto.view(slots, [1, count], [0, first]), stored))


def read_pages(
    cache: Tile,
    block_table: Tile,
    sequence: Index,
    start: Index,
    length: Index,
    shape: list[int],
    column: Index = 0,
) -> Tile:
    """A tile of a sequence's cache from position `start`, a page edge. `length` rows are valid."""
    rows, width = shape
    set_vector_tile([PAGE_SIZE, width], PAGE_SIZE * max(width, 16))
    last_page = (start + length - 1) // PAGE_SIZE
    tile = pypto.tensor(shape, cache.dtype, "pages")
    for offset in range(0, rows, PAGE_SIZE):
        page = block_table[sequence, (start // PAGE_SIZE + offset // PAGE_SIZE).min(last_page)]
        filled = (length - offset).max(0).min(PAGE_SIZE)
        tile[offset : offset + PAGE_SIZE, 0:] = pypto.view(
            cache, [PAGE_SIZE, width], [page * PAGE_SIZE, column], valid_shape=[filled, width]
        )
    return pypto.view(tile, shape, [0, 0], valid_shape=[length, width])


def gather_rows(
    cache: Tile, block_table: Tile, sequence: Index, positions: Tile, context_limit: int
) -> Tile:
    """The cache's rows at a sequence's positions [1, n], and no others.

    To survive lowering, all n must be valid, and the cache's height annotated as static.
    """
    set_vector_tile([positions.shape[1], cache.shape[1]])
    pages = pypto.view(block_table, [1, pages_for(context_limit)], [sequence, 0])
    return pypto.experimental.gather_in_ub(cache, positions, pages, PAGE_SIZE, -2)
