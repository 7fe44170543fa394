"""The gated delta rule for prefill, a chunk of tokens at a time.

Within a chunk, each token's correction to the state depends on those before it through a unit
triangular system. `delta_solve` inverts those, for all chunks at once. Only `delta_scan`, which is
four products a chunk, runs in order. A short chunk is padded with zeros, which change nothing.
"""

import math
from functools import lru_cache

import pypto
import torch
from pypto import DT_FP32, DT_INT32, DYNAMIC, STATIC
from torch.nn import functional

from zoo_core.ops import Arguments, Op, op
from zoo_core.ops.attention import is_last
from zoo_core.ops.tiles import (
    Index,
    Tile,
    jit_options,
    set_cube_tile,
    set_vector_tile,
    whole_rows,
    with_rows,
)
from zoo_qwen3_5.kernels.heads import Heads, unit_rows

CHUNK = 128  # the cube's tallest tile: half as many tasks, and edges, as with 64
_LEVELS = CHUNK.bit_length() - 1
_CAUSAL, _DIAGONAL, _FIRST_LEVEL = range(3)
# A state that decays by this is gone, in FP32. Stronger decays would only make the running sums so
# large that their differences lose the weak decays between them.
_LEAST_LOG_DECAY = -24.0


@lru_cache(maxsize=4)
def masks(device: torch.device) -> torch.Tensor:
    """Square masks, one below another: causal, the identity, then each level's of `_inverse`."""
    tokens, causal = torch.arange(CHUNK), torch.ones(CHUNK, CHUNK).tril()
    together = [(tokens[:, None] >> n == tokens >> n) * causal for n in range(_LEVELS + 1)]
    signs = [2 * together[n] - together[n + 1] for n in range(_LEVELS)]
    return torch.cat([causal, together[0], *signs]).to(device)


def _mask(stack: Tile, number: int) -> Tile:
    return whole_rows(stack, number * CHUNK, CHUNK)


def _product(a: Tile, b: Tile, *, a_trans: bool = False, b_trans: bool = False) -> Tile:
    rows, depth = a.shape[::-1] if a_trans else a.shape
    set_cube_tile(rows, depth, b.shape[0 if b_trans else 1], DT_FP32)
    return pypto.matmul(a, b, DT_FP32, a_trans=a_trans, b_trans=b_trans)


def _padded(matrix: Tile, tiles: Tile, tile: Index, column: Index, width: int) -> Tile:
    set_vector_tile([CHUNK, width], CHUNK * CHUNK)
    corner, valid = [tiles[tile, 0], column], [tiles[tile, 1], width]
    padded = pypto.fillpad(pypto.view(matrix, [CHUNK, width], corner, valid_shape=valid))
    return with_rows(padded, CHUNK)


def _naive_padded(x: torch.Tensor, tiles: torch.Tensor) -> torch.Tensor:
    spans = tiles[:, :2].tolist()
    return torch.stack([functional.pad(x[row : row + n], (0, 0, 0, CHUNK - n)) for row, n in spans])


def _column(matrix: Tile, row: Index, rows: int, column: Index) -> Tile:
    return pypto.view(matrix, [rows, 1], [row, column], valid_shape=[rows, 1])


def _inverse(system: Tile, stack: Tile) -> Tile:
    """Of a unit lower triangular matrix, by doubling the blocks on its diagonal.

    With X the inverse of the small blocks, B those blocks and C what joins them in pairs, the next
    is X - X C X = X (B - C) X: products alone, on the cube. A series in powers of the system would
    be as quick, but cancels catastrophically when a chunk's keys are alike.
    """
    inverse, *levels = (system * _mask(stack, _FIRST_LEVEL + n) for n in range(_LEVELS))
    for level in levels:
        inverse = _product(_product(inverse, level), inverse)
    return inverse


@op
def delta_sums(count: int) -> Op:
    """Log decays and betas [tokens, count], tiles, masks -> each chunk's running sums of the
    decays [tiles * CHUNK, count], the same transposed [tiles * count, CHUNK], and its betas padded.
    """

    def emit(
        decays: pypto.Tensor([DYNAMIC, count], DT_FP32),
        betas: pypto.Tensor([DYNAMIC, count], DT_FP32),
        tiles: pypto.Tensor([DYNAMIC, 4], DT_INT32),
        stack: pypto.Tensor([STATIC, CHUNK], DT_FP32),
        sums: pypto.Tensor([DYNAMIC, count], DT_FP32),
        sums_across: pypto.Tensor([DYNAMIC, CHUNK], DT_FP32),
        padded_betas: pypto.Tensor([DYNAMIC, count], DT_FP32),
    ):
        for tile in pypto.loop(tiles.shape[0]):
            logs = pypto.maximum(_padded(decays, tiles, tile, 0, count), _LEAST_LOG_DECAY)
            running = _product(_mask(stack, _CAUSAL), logs)
            sums[tile * CHUNK :, 0:] = running
            # Not summed again: `delta_solve` subtracts the two, so they must round alike.
            sums_across[tile * count :, 0:] = _product(
                with_rows(running, CHUNK), _mask(stack, _DIAGONAL), a_trans=True
            )
            padded_betas[tile * CHUNK :, 0:] = _padded(betas, tiles, tile, 0, count)

    def naive(a: Arguments) -> None:
        sums = _naive_padded(a.decays, a.tiles).clamp(min=_LEAST_LOG_DECAY).cumsum(1)
        a.sums[:], a.sums_across[:] = sums.flatten(0, 1), sums.mT.flatten(0, 1)
        a.padded_betas[:] = _naive_padded(a.betas, a.tiles).flatten(0, 1)

    return Op(emit, naive)


@op
def delta_solve(heads: Heads) -> Op:
    """qkv [tokens, width], tiles, masks, `delta_sums` -> five [tiles * heads * CHUNK, any].

    With S the state before the chunk, its corrections are `fresh - stale @ S`, its outputs are
    `queries @ S + scores @ corrections`, and the state gains `keys.T @ corrections`.
    """
    key_dim, value_dim, count, group = heads.key_dim, heads.value_dim, heads.values, heads.group
    width, key_width = heads.width, heads.key_width

    def solve(inputs: list[Tile], tile: Index, key_head: Index, outputs: list[Tile]) -> None:
        qkv, tiles, stack, sums, sums_across, betas = inputs
        q = unit_rows(_padded(qkv, tiles, tile, key_head * key_dim, key_dim)) * key_dim**-0.5
        k = unit_rows(_padded(qkv, tiles, tile, key_width + key_head * key_dim, key_dim))
        query_keys, key_keys = _product(q, k, b_trans=True), _product(k, k, b_trans=True)
        for member in range(group):
            head, first = key_head * group + member, tile * CHUNK
            v = _padded(qkv, tiles, tile, 2 * key_width + head * value_dim, value_dim)
            set_vector_tile([CHUNK, CHUNK])
            total, beta = _column(sums, first, CHUNK, head), _column(betas, first, CHUNK, head)
            across = pypto.expand_clone(
                whole_rows(sums_across, tile * count + head, 1), [CHUNK] * 2
            )
            between = pypto.exp(pypto.minimum((across - total) * -1.0, 0.0)) * _mask(stack, _CAUSAL)
            system, identity = key_keys * between * beta, _mask(stack, _DIAGONAL)
            inverse = _inverse(system - system * identity + identity, stack)
            since_start = pypto.exp(total)
            until_end = pypto.exp((total - _column(sums, first + CHUNK - 1, 1, head)) * -1.0)
            results = [
                _product(inverse, v * beta),
                _product(inverse, k * (beta * since_start)),
                q * since_start,
                k * until_end,
                query_keys * between,
            ]
            for output, result in zip(outputs, results, strict=True):
                output[(tile * count + head) * CHUNK :, 0:] = result

    def emit(
        qkv: pypto.Tensor([DYNAMIC, width], DT_FP32),
        tiles: pypto.Tensor([DYNAMIC, 4], DT_INT32),
        stack: pypto.Tensor([STATIC, CHUNK], DT_FP32),
        sums: pypto.Tensor([DYNAMIC, count], DT_FP32),
        sums_across: pypto.Tensor([DYNAMIC, CHUNK], DT_FP32),
        betas: pypto.Tensor([DYNAMIC, count], DT_FP32),
        fresh: pypto.Tensor([DYNAMIC, value_dim], DT_FP32),
        stale: pypto.Tensor([DYNAMIC, key_dim], DT_FP32),
        queries: pypto.Tensor([DYNAMIC, key_dim], DT_FP32),
        keys: pypto.Tensor([DYNAMIC, key_dim], DT_FP32),
        scores: pypto.Tensor([DYNAMIC, CHUNK], DT_FP32),
    ):
        for tile in pypto.loop(tiles.shape[0]):
            for key_head in pypto.loop(heads.keys):
                inputs = [qkv, tiles, stack, sums, sums_across, betas]
                solve(inputs, tile, key_head, [fresh, stale, queries, keys, scores])

    def naive(a: Arguments) -> None:
        for tile, rows in enumerate(_naive_padded(a.qkv, a.tiles)):
            q, k, v = heads.naive_split(rows)
            total, beta = (x.view(-1, CHUNK, count)[tile].T[..., None] for x in (a.sums, a.betas))
            between = (total - total.mT).exp().tril()
            inverse = ((k @ k.mT * between * beta).tril(-1) + torch.eye(CHUNK)).inverse() * beta.mT
            own = slice(tile * count * CHUNK, (tile + 1) * count * CHUNK)
            a.fresh[own] = (inverse @ v).flatten(0, 1)
            a.stale[own] = (inverse @ (k * total.exp())).flatten(0, 1)
            a.queries[own] = (q * total.exp()).flatten(0, 1)
            a.keys[own] = (k * (total[:, -1:] - total).exp()).flatten(0, 1)
            a.scores[own] = (q @ k.mT * between).flatten(0, 1)

    return Op(emit, naive, jit_options(cube_batch=group, vector_batch=4))


@op
def delta_scan(heads: Heads, moves: bool = False) -> Op:
    """Spans [sequences, 3], tiles, sums, `delta_solve`, states twice, out [tokens, value_width].

    A span is a sequence's first tile, its number of tiles and its slot. Were the states one
    argument, each head would wait for the last to have written its own. With `moves`, a span ends
    in another slot, which gets the new state.
    """
    key_dim, value_dim, count = heads.key_dim, heads.value_dim, heads.values
    together = math.gcd(count, 4)  # a stitch's 128 loop bodies then hold many heads' chains

    def advanced(
        state: Tile, solved: list[Tile], sums: Tile, tile: Index, head: Index, tokens: Index
    ) -> list[Tile]:
        first = (tile * count + head) * CHUNK
        fresh, stale, queries, keys, scores = (whole_rows(part, first, CHUNK) for part in solved)
        set_vector_tile([CHUNK, value_dim])
        corrections = fresh - _product(stale, state)
        before, within = _product(queries, state), _product(scores, corrections)
        read = with_rows(before, tokens) + with_rows(within, tokens)
        decay = pypto.exp(_column(sums, tile * CHUNK + CHUNK - 1, 1, head))
        kept = state * pypto.expand_clone(decay, [1, value_dim])
        return [kept + _product(keys, corrections, a_trans=True), read]

    def emit(
        spans: pypto.Tensor([DYNAMIC, 3 + moves], DT_INT32),
        tiles: pypto.Tensor([DYNAMIC, 4], DT_INT32),
        sums: pypto.Tensor([DYNAMIC, count], DT_FP32),
        fresh: pypto.Tensor([DYNAMIC, value_dim], DT_FP32),
        stale: pypto.Tensor([DYNAMIC, key_dim], DT_FP32),
        queries: pypto.Tensor([DYNAMIC, key_dim], DT_FP32),
        keys: pypto.Tensor([DYNAMIC, key_dim], DT_FP32),
        scores: pypto.Tensor([DYNAMIC, CHUNK], DT_FP32),
        states: pypto.Tensor([DYNAMIC, value_dim], DT_FP32),
        new_states: pypto.Tensor([DYNAMIC, value_dim], DT_FP32),
        out: pypto.Tensor([DYNAMIC, heads.value_width], DT_FP32),
    ):
        for span in pypto.loop(spans.shape[0]):
            for first in pypto.loop(0, count, together):
                own = [first + n for n in range(together)]
                carried = [pypto.tensor([key_dim, value_dim], DT_FP32, "carried") for _ in own]
                homes = [(spans[span, 2] * count + head) * key_dim for head in own]
                new_homes = [(spans[span, 2 + moves] * count + head) * key_dim for head in own]
                for _ in pypto.loop(1):
                    set_vector_tile([key_dim, value_dim], CHUNK * CHUNK)
                    for state, home in zip(carried, homes, strict=True):
                        state[:] = whole_rows(states, home, key_dim) + 0.0
                for index in pypto.loop(spans[span, 1]):
                    tile, solved = [spans[span, 0] + index, [fresh, stale, queries, keys, scores]]
                    ends = is_last(index)
                    for head, state, home in zip(own, carried, new_homes, strict=True):
                        after, read = advanced(
                            with_rows(state, key_dim), solved, sums, tile, head, tiles[tile, 1]
                        )
                        out[tiles[tile, 0] :, head * value_dim :] = read
                        if ends:
                            new_states[home:, 0:] = after
                        else:
                            state[:] = after

    def naive(a: Arguments) -> None:
        solved = a.fresh, a.stale, a.queries, a.keys, a.scores
        for first, tiles, slot, new_slot in a.spans[:, [0, 1, 2, -1]].tolist():
            state = a.states.view(-1, count, key_dim, value_dim)[slot]
            for tile, (row, n, _, _) in enumerate(a.tiles[first : first + tiles].tolist(), first):
                fresh, stale, q, k, scores = (
                    x.unflatten(0, (-1, count, CHUNK))[tile] for x in solved
                )
                new = fresh - stale @ state
                a.out[row : row + n] = (q @ state + scores @ new).transpose(0, 1).flatten(1)[:n]
                state = state * a.sums[tile * CHUNK + CHUNK - 1, :, None, None].exp() + k.mT @ new
            a.new_states.view(-1, *state.shape)[new_slot] = state

    return Op(emit, naive, jit_options(cube_batch=2, vector_batch=2))
