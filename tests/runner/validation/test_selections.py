import pytest
import torch

from zoo_core.reference import Selection
from zoo_runner.validation.judging.selections import SelectionJudge, selection_gaps

INF = torch.inf
SCORES = torch.tensor([[2.0, 1.0, 0.999, 0.5, -INF]])
CHOSEN = torch.tensor([[0, 1]])


@pytest.mark.parametrize(
    ("ours", "gap"),
    [
        ([1, 0], 0),
        ([0, 2], 0.0005),
        ([0, 3], 0.25),
        ([1, 2], 0.5005),  # took both of a tie, and passed over the best
        ([0, 0], INF),
        ([0, 4], INF),
        ([0, 5], INF),
        ([0, -1], INF),
    ],
)
def test_gaps(ours, gap):
    assert selection_gaps(torch.tensor([ours]), CHOSEN, SCORES).item() == pytest.approx(gap, 1e-3)


def test_only_as_many_choices_count_as_there_were_candidates():
    scores, chosen = torch.tensor([[1.0, -INF]] * 2), torch.tensor([[0, -1]] * 2)
    assert selection_gaps(torch.tensor([[0, 77], [77, 0]]), chosen, scores).tolist() == [0, INF]


def test_the_chain_adopts_near_ties_only():
    selection = Selection(chosen=CHOSEN.repeat(3, 1), scores=SCORES.repeat(3, 1), roundings=2)
    judge = SelectionJudge({"experts": selection}, torch.bfloat16, adopt_all=False)
    ours = torch.tensor([[0, 2], [0, 3]], dtype=torch.int32)
    judge.see(torch.tensor([0, 1]), "experts", ours)
    assert ours.tolist() == [[0, 1], [0, 3]]
    assert (judge.gaps["experts"] <= judge.limit("experts")).tolist() == [True, False]
