import json
from dataclasses import replace

import pytest
from support.bugs import plant
from support.checkpoints import save_checkpoint

from zoo_runner.validation.mutation import campaign


@pytest.fixture(scope="module")
def short(tmp_path_factory):
    folder = tmp_path_factory.mktemp("short")
    return save_checkpoint(folder, max_position_embeddings=64, num_hidden_layers=1)


def test_faults_are_caught_and_a_blind_validation_lets_them_survive(zoo, short, monkeypatch):
    def outcome():
        status, out, _ = zoo("mutate", short, "--count", 16, "--seed", 1, "--json")
        found = json.loads(out)
        assert (status, found["tried"]) == (0, 16)
        assert found["caught"] + len(found["survivors"]) == 16
        # A context of 64 never carries a softmax from one tile of keys to the next.
        assert "decode_attention" in {line["kernel"] for line in found["unreached"]}
        return found["survivors"]

    few = outcome()
    monkeypatch.setattr(campaign, "LOGIC", replace(campaign.LOGIC, limit=1e30))
    many = outcome()
    assert len(few) <= 3 < len(many)
    assert all(survivor in many for survivor in few)  # the same seed plants the same faults
    assert {key for survivor in many for key in survivor} == {"kernel", "source", "change"}
    assert all(survivor["source"].rpartition(".py:")[2].isdigit() for survivor in many)


def test_a_model_that_is_already_wrong_is_refused(zoo, short, monkeypatch, tmp_path):
    plant(
        monkeypatch, tmp_path, "zoo_core.ops.activations:gated", "(gate) * up", "(gate) * up * 2.0"
    )
    status, out, err = zoo("mutate", short)
    assert (status, out) == (2, "")
    assert "fails its validation at stage mlp with no fault planted" in err
