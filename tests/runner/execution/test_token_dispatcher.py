"""Under data parallelism, a token goes only to the ranks that hold its experts."""

from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from threading import Barrier

import pytest
import torch

from zoo_core.plugin.ranks import Groups, Ranks
from zoo_runner.execution.token_dispatcher import TokenDispatcher

EXPERTS = 12  # two on each rank of three groups of two
# The second rank of each group holds experts 2 and 3, 6 and 7, and 10 and 11.
PICKS = [[[2, 3], [0, 7], [6, 2]], [[4, 5]], [[3, 8], [1, 9]]]
TOKENS = [[1.0, 2.0, 3.0], [4.0], [5.0, 6.0]]


def second_ranks(capturable):
    """What each group's second rank is sent, and the sums of what comes back to it."""
    barrier, posted = Barrier(3, timeout=60), {}

    def run(group):
        def all_to_all(out, rows, received, sent):
            posted[group] = rows.tensor_split([*accumulate(sent)])
            barrier.wait()
            parts = [posted[source][group] for source in range(3)]
            assert [*map(len, parts)] == [*received]
            out.copy_(torch.cat(parts))
            barrier.wait()

        ranks = Ranks(1, 2, groups=Groups(group, 3, rows=[3, 1, 2], capturable=capturable))
        own = torch.tensor(TOKENS[group])[:, None]
        picks = torch.tensor(PICKS[group], dtype=torch.int32)
        x, picks, weights, send_back = TokenDispatcher(all_to_all)(
            ranks, EXPERTS, own, picks, own.expand(-1, 2) * 10
        )
        assert weights.equal(x.expand(-1, 2) * 10)
        is_own = picks // 2 == ranks.everyone.index
        assert not is_own[x[:, 0] == 0].any()  # padding gives the experts no work
        parts, rows, ones = send_back(x * is_own.sum(1, keepdim=True))
        return x[:, 0].tolist(), (parts[rows, 0] * ones).sum(1).tolist()

    with ThreadPoolExecutor(3) as pool:
        return zip(*pool.map(run, range(3)), strict=True)


@pytest.mark.parametrize(
    ("capturable", "expected"),
    [
        (False, ([1, 3, 5, 0, 0, 0], [2, 3, 0, 0, 0, 0], [0] * 6)),
        (True, ([1, 2, 3, 4, 5, 6],) * 3),
    ],
)
def test_each_rank_gets_the_tokens_of_its_experts_and_returns_their_outputs(capturable, expected):
    received, sums = second_ranks(capturable)
    assert received == expected
    assert sums == ([2, 2, 6], [0], [5, 0])
