"""Routing by a table of token ids."""

import pypto
from pypto import DT_INT32, DYNAMIC

from zoo_core.ops import Arguments, Op, op
from zoo_core.ops.tiles import set_vector_tile, whole_rows
from zoo_deepseek_v4.config import DeepseekV4Config


@op
def hashed_experts(config: DeepseekV4Config) -> Op:
    """Token ids [tokens], table [vocabulary, chosen] -> each token's experts [tokens, chosen]."""
    vocabulary, chosen = config.vocab_size, config.num_experts_per_tok

    def emit(
        token_ids: pypto.Tensor([DYNAMIC], DT_INT32),
        table: pypto.Tensor([vocabulary, chosen], DT_INT32),
        out: pypto.Tensor([DYNAMIC, chosen], DT_INT32),
    ):
        for row in pypto.loop(token_ids.shape[0]):
            set_vector_tile([1, chosen])
            out[row:, 0:] = whole_rows(table, token_ids[row], 1)

    def naive(a: Arguments) -> None:
        a.out[:] = a.table[a.token_ids]

    return Op(emit, naive)
