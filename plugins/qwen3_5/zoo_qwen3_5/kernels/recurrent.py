"""The gated delta rule for one token of each sequence: decay the state, correct it, read it."""

import math

import pypto
from pypto import DT_FP32, DT_INT32, DYNAMIC

from zoo_core.ops import Arguments, Op, op
from zoo_core.ops.tiles import (
    Index,
    Tile,
    jit_options,
    one_task,
    round_up,
    set_vector_tile,
    whole_rows,
)
from zoo_qwen3_5.kernels.heads import Heads, unit_rows

_TILE = 64, 128  # whole rows of a published state, which load in whole cache lines


def _part(matrix: Tile, row: Index, column: Index, width: int) -> Tile:
    return pypto.view(matrix, [1, width], [row, column], valid_shape=[1, width])


@op
def delta_step(heads: Heads, moves: bool = False, *, heads_per_body: int = 8) -> Op:
    """qkv [tokens, width], log decays, betas, rows and slots [n, 2], states twice, out.

    PyPTO takes reading and writing one argument in one loop body for a cycle, so it comes twice.
    With `moves`, each slot is followed by another, which gets the new state.
    """
    key_dim, value_dim, count, group = heads.key_dim, heads.value_dim, heads.values, heads.group
    width, key_width, value_width = heads.width, heads.key_width, heads.value_width
    together = math.gcd(count, heads_per_body)  # a stitch holds only 128 loop bodies

    def unit_column(qkv: Tile, row: Index, column: Index) -> Tile:
        set_vector_tile([1, key_dim])
        return pypto.reshape(unit_rows(_part(qkv, row, column, key_dim)), [key_dim, 1])

    def stepped(
        state: Tile, qkv: Tile, decays: Tile, betas: Tile, row: Index, head: Index
    ) -> list[Tile]:
        query = unit_column(qkv, row, head // group * key_dim)
        key = unit_column(qkv, row, key_width + head // group * key_dim)
        value = _part(qkv, row, 2 * key_width + head * value_dim, value_dim)
        pypto.set_vec_tile_shapes(*map(min, _TILE, (key_dim, round_up(value_dim, 16))))
        decay = pypto.expand_clone(pypto.exp(_part(decays, row, head, 1)), [1, value_dim])
        state = state * decay
        error = (value - pypto.sum(state * key, 0, keepdim=True)) * _part(betas, row, head, 1)
        state = state + pypto.expand_clone(error, state.shape) * key
        return [state, pypto.sum(state * query, 0, keepdim=True) * key_dim**-0.5]

    def emit(
        qkv: pypto.Tensor([DYNAMIC, width], DT_FP32),
        decays: pypto.Tensor([DYNAMIC, count], DT_FP32),
        betas: pypto.Tensor([DYNAMIC, count], DT_FP32),
        tokens: pypto.Tensor([DYNAMIC, 2 + moves], DT_INT32),
        states: pypto.Tensor([DYNAMIC, value_dim], DT_FP32),
        new_states: pypto.Tensor([DYNAMIC, value_dim], DT_FP32),
        out: pypto.Tensor([DYNAMIC, value_width], DT_FP32),
    ):
        for token in pypto.loop(tokens.shape[0]):
            row, slot, new_slot = [tokens[token, 0], tokens[token, 1], tokens[token, 1 + moves]]
            for first in pypto.loop(0, count, together):
                for head in [first + n for n in range(together)]:
                    with one_task():
                        state = whole_rows(states, (slot * count + head) * key_dim, key_dim)
                        state, read = stepped(state, qkv, decays, betas, row, head)
                        new_states[(new_slot * count + head) * key_dim :, 0:] = state
                        out[row:, head * value_dim :] = read

    def naive(a: Arguments) -> None:
        for row, slot, new_slot in a.tokens[:, [0, 1, -1]].tolist():
            q, k, v = heads.naive_split(a.qkv[row, None])
            state = a.states.view(-1, count, key_dim, value_dim)[slot]
            state = state * a.decays[row, :, None, None].exp()
            state += k.mT @ (v - k @ state) * a.betas[row, :, None, None]
            a.new_states.view(-1, *state.shape)[new_slot] = state
            a.out[row] = (q @ state).flatten()

    tilings = {"heads_per_body": [n for n in (2, 4, 8, 16) if count % n == 0]}
    return Op(emit, naive, jit_options(vector_batch=min(together, 4)), tilings=tilings)
