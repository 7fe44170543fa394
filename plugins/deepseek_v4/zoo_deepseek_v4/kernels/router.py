"""The two kinds of routing: by a table of token ids, and by learned scores."""

import pypto
from pypto import DT_FP32, DT_INT32, DYNAMIC
from torch import Tensor
from torch.nn import functional

from zoo_core.ops import Arguments, Op, op
from zoo_core.ops.activations import softplus
from zoo_core.ops.routing import set_routing_tile
from zoo_core.ops.tiles import VECTOR_ROWS, Tile, rows_of, set_vector_tile, whole_rows
from zoo_deepseek_v4.config import DeepseekV4Config


def sqrt_softplus(x: Tile) -> Tile:
    return pypto.sqrt(softplus(x))


def naive_sqrt_softplus(x: Tensor) -> Tensor:
    return functional.softplus(x).sqrt()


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


@op
def choose_experts(config: DeepseekV4Config) -> Op:
    """Router logits [tokens, experts], bias [1, experts] -> picks [tokens, chosen]."""
    experts, chosen = config.n_routed_experts, config.num_experts_per_tok

    def emit(
        logits: pypto.Tensor([DYNAMIC, experts], DT_FP32),
        bias: pypto.Tensor([1, experts], DT_FP32),
        out: pypto.Tensor([DYNAMIC, chosen], DT_INT32),
    ):
        for row in pypto.loop(0, logits.shape[0], VECTOR_ROWS):
            set_routing_tile(experts)
            scores = sqrt_softplus(rows_of(logits, row, VECTOR_ROWS)) + bias
            out[row:, 0:] = pypto.topk(scores, chosen, -1, True)[1]

    def naive(a: Arguments) -> None:
        a.out[:] = (naive_sqrt_softplus(a.logits) + a.bias).topk(chosen).indices

    return Op(emit, naive)
