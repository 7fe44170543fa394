import json
import shutil

import pytest
from support.checkpoints import TINY_QWEN3_5, random_ids, save_byte_tokenizer, save_published
from support.deepseek import TINY_V4, TINY_V32

import zoo_core
from zoo_core import ZooError
from zoo_core.discovery.registry import Registry
from zoo_runner.engine import scheduler

# With so few tokens, even an untrained MTP layer is often right.
MODELS = {
    "v3.2": {**TINY_V32, "vocab_size": 5, "num_hidden_layers": 2, "num_nextn_predict_layers": 1},
    "v4": {**TINY_V4, "vocab_size": 5, "num_hidden_layers": 3},
    "qwen3.5": {**TINY_QWEN3_5, "vocab_size": 5},
}
PROMPTS = [random_ids(length, seed=length, vocabulary=5) for length in (1, 10, 120)]
NEW = 16


@pytest.fixture(
    scope="module",
    params=["v4", *(pytest.param(n, marks=pytest.mark.slow) for n in ("v3.2", "qwen3.5"))],
)
def models(request, tmp_path_factory, platform):
    folder = tmp_path_factory.mktemp("mtp")
    save_published(folder, MODELS[request.param], speculative="mtp")
    settings = {"platform": platform, "dtype": "float32"}
    return folder, *(zoo_core.load(folder, speculative=s, **settings) for s in (None, "mtp"))


def reference_acceptance(folder, prompt, new_tokens):
    """Replay the scheduler's rule on the drafts that the reference's MTP layer makes."""
    tokens = prompt + new_tokens
    plugin = Registry().serving(json.loads((folder / "config.json").read_text())["model_type"])
    layers = json.loads((folder / "config.json").read_text())["num_hidden_layers"]
    arguments = {"sequences": [tokens[:-1]], "next_tokens": [tokens[1:]], "layers": layers}
    arguments["int8"] = False
    guesses = plugin.call("reference_forward", folder=folder, **arguments).draft.logits.argmax(1)
    known, drafted, accepted = len(prompt) + 1, 0, 0
    while known + 1 < len(tokens):
        right = int(guesses[known - 2]) == tokens[known]
        known, drafted, accepted = known + 1 + right, drafted + 1, accepted + right
    return drafted, accepted


@pytest.mark.slow
@pytest.mark.parametrize("step_tokens", [512, 37])
def test_greedy_output_is_unchanged_by_right_and_wrong_drafts(models, monkeypatch, step_tokens):
    folder, plain, drafting = models
    expected = plain.generate(PROMPTS, NEW, ignore_eos=True)
    monkeypatch.setattr(scheduler, "STEP_TOKENS", step_tokens)
    completions = drafting.generate(PROMPTS, NEW, ignore_eos=True)
    assert [c.token_ids for c in completions] == [c.token_ids for c in expected]
    assert 0 < sum(c.accepted for c in completions) < sum(c.drafted for c in completions)
    last = completions[-1]
    assert (last.drafted, last.accepted) == reference_acceptance(
        folder, PROMPTS[-1], last.token_ids
    )


@pytest.mark.slow
def test_seeded_samples_penalties_and_stops_are_unchanged_too(models):
    _, plain, drafting = models
    settings = {"temperature": 1.0, "seed": 4, "frequency_penalty": 0.5}
    results = [m.generate(PROMPTS[:2], NEW, **settings) for m in (plain, drafting)]
    first, second = ([(c.token_ids, c.finish_reason) for c in result] for result in results)
    assert first == second


@pytest.mark.slow
@pytest.mark.parametrize("patience", [0, 60])
def test_a_grammar_holds_drafts_whether_its_masks_are_late_or_not(
    models, tmp_path, platform, monkeypatch, patience
):
    save_byte_tokenizer(folder := shutil.copytree(models[0], tmp_path / "model"))
    monkeypatch.setattr("zoo_runner.engine.request._MASK_SECONDS", patience)
    schema = {"type": "string", "minLength": 12, "maxLength": 12}
    wanted = {"type": "json_schema", "json_schema": {"schema": schema}}
    plain, drafting = (
        zoo_core.load(folder, None, platform, "float32", speculative=speculative).generate(
            PROMPTS, NEW, ignore_eos=True, response_format=wanted
        )
        for speculative in (None, "mtp")
    )
    assert [c.token_ids for c in drafting] == [c.token_ids for c in plain]
    assert {(len(json.loads(c.text)), c.finish_reason) for c in drafting} == {(12, "stop")}
    assert sum(c.accepted for c in drafting)


@pytest.mark.slow  # the conformance kit does the same
def test_the_mtp_layer_validates(models, platform):
    report = zoo_core.validate(
        models[0], None, platform, "float32", prompt_len=40, speculative="mtp"
    )
    assert report.verdict == "pass", report.first_failure
    assert report.checks[-1].stage == "draft logits"


@pytest.mark.slow
def test_the_acceptance_rate_is_reported(zoo, tmp_path):
    save_byte_tokenizer(save_published(tmp_path, TINY_V4, num_hidden_layers=1, speculative="mtp"))
    arguments = ("--prompt", "hi", "--raw", "--max-tokens", 4, "--speculative", "mtp")
    status, _, err = zoo("run", tmp_path, *arguments)
    assert status == 0
    assert "of 2 drafts accepted" in err


def test_a_checkpoint_with_no_mtp_weights(tiny, tmp_path):
    with pytest.raises(ZooError, match="needs an MTP layer"):
        zoo_core.load(tiny, speculative="mtp")
    with pytest.raises(ZooError, match=r"needs the MTP weights, but .* lacks the tensors mtp\.0"):
        zoo_core.load(save_published(tmp_path, TINY_V4), speculative="mtp")
