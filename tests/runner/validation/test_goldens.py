"""From a failure to its cause: the replay command, goldens and the report page."""

import json
import shlex
import shutil
from html.parser import HTMLParser
from pathlib import Path

import pytest
from support.bugs import misread
from support.checkpoints import edit_json, edit_tensors, save_published
from support.deepseek import TINY_V4

SHORT = ("--validate", "--prompt-len", 12, "--batch", 2)


def no_reference(monkeypatch):
    monkeypatch.setattr("transformers.AutoModelForCausalLM.from_config", None)


def test_a_failure_names_its_kernels_and_the_command_that_replays_it(
    zoo, folder, monkeypatch, tmp_path
):
    folder = folder.rename(tmp_path / "it's $(here)")
    misread(monkeypatch, "1.post", "0.post")
    status, out, _ = zoo("run", folder, *SHORT, "--seed", 3)
    assert status == 1
    assert "first wrong at layer 1, stage mlp, token 0 of sequence 0: relative L2 is" in out
    assert "ops/linear.py:" in out
    command = shlex.split(out.partition("Replay it with: ")[2])
    status, replayed, _ = zoo(*command[1:], "--json")
    (check,) = json.loads(replayed)["checks"]
    assert (status, check["layer"], check["stage"]) == (1, 1, "mlp")
    assert f"is {check['token_error']:.3g} there, limit 0.03. 28 of 28 tokens failed" in out
    assert f"the worst with {check['error']:.3g}." in out
    assert "so this looks like logic" in out
    status, out, _ = zoo("run", folder, *SHORT, "--only", "1:attention")
    assert status == 0
    assert "PASS for 1:attention alone" in out


@pytest.mark.parametrize("only", ["2:mlp", "0:norm", "mlp", "-1:mlp"])
def test_only_a_stage_that_exists(zoo, tiny, only):
    assert zoo("run", tiny, *SHORT, f"--only={only}")[:2] == (2, "")


@pytest.mark.slow
def test_goldens_replay_every_check_without_the_reference(zoo, tmp_path, monkeypatch):
    folder = save_published(
        tmp_path / "v4", TINY_V4, num_hidden_layers=1, compress_ratios=[4, 0], speculative="mtp"
    )
    arguments = (*SHORT, "--speculative", "mtp", "--json")
    live = json.loads(zoo("run", folder, *arguments, "--save-data", tmp_path / "a/data")[1])
    no_reference(monkeypatch)
    moved, data = (
        folder.rename(tmp_path / "elsewhere"),
        (tmp_path / "a/data").rename(tmp_path / "b"),
    )
    status, out, _ = zoo("run", moved, *arguments, "--golden-data", data)
    assert (status, json.loads(out)["checks"]) == (0, live["checks"])
    assert zoo("run", moved, *arguments, "--golden-data", data, "--only", "1:mlp")[0] == 0
    assert list((tmp_path / "a").iterdir()) == []


def test_goldens_of_format_version_1_still_replay(zoo, monkeypatch):
    stored = Path(__file__).parents[2] / "data/goldens-v1"
    no_reference(monkeypatch)
    arguments = ("--validate", "--prompt-len", 3, "--batch", 1, "--decode-steps", 1)
    assert zoo("run", stored / "checkpoint", *arguments, "--golden-data", stored / "data")[0] == 0


def test_goldens_of_format_version_1_still_replay_for_a_listed_name(zoo, monkeypatch):
    """Their fingerprint holds a digest of the synthetic weights."""
    no_reference(monkeypatch)
    sizes = ("--layers", 1, "--prompt-len", 1, "--batch", 1, "--decode-steps", 0)
    data = Path(__file__).parents[2] / "data/goldens-v1/smollm2-135m"
    status, out, _ = zoo("run", "smollm2-135m", "--validate", *sizes, "--golden-data", data)
    assert status == 0
    assert "do not record the plugin's reference" in out


@pytest.fixture
def data(zoo, folder, tmp_path):
    assert zoo("run", folder, *SHORT, "--save-data", tmp_path / "data")[0] == 0
    return tmp_path / "data"


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (
            lambda f, d: edit_tensors(f, lambda t: t["lm_head.weight"][9, :1].neg_()),
            (),
            "since: weights",
        ),
        (lambda f, d: edit_json(f / "config.json", rms_norm_eps=0.1), (), "since: config"),
        (lambda f, d: None, ("--seed", 1), "since: input tokens"),
        (lambda f, d: None, ("--layers", 1), "layers (2 then, 1 now)"),
        (
            lambda f, d: (d / "main-1.safetensors").write_text(""),
            (),
            "main-1.safetensors is damaged",
        ),
        (lambda f, d: edit_json(d / "manifest.json", format_version=2), (), "upgrade zoo"),
        (lambda f, d: shutil.rmtree(d), (), "manifest.json is missing"),
    ],
)
def test_stale_or_damaged_goldens_are_refused(zoo, folder, data, change, options, message):
    change(folder, data)
    status, out, err = zoo("run", folder, *SHORT, *options, "--golden-data", data)
    assert (status, out) == (2, "")
    assert message in err


def test_saving_loses_nothing(zoo, folder, data, monkeypatch):
    before = {path.name: path.read_bytes() for path in data.iterdir()}
    with monkeypatch.context() as patch:
        patch.setattr("zoo_runner.validation.expected.goldens._digest_of_json", lambda _: object())
        assert zoo("run", folder, *SHORT, "--save-data", data)[0] == 2
    assert {path.name: path.read_bytes() for path in data.iterdir()} == before
    assert sorted(path.name for path in data.parent.iterdir()) == ["checkpoint", "data"]
    assert zoo("run", folder, *SHORT, "--layers", 1, "--save-data", data)[0] == 0
    (data / "notes.txt").write_text("mine")
    assert "notes.txt" in zoo("run", folder, *SHORT, "--save-data", data)[2]


def test_the_report_is_self_contained_and_escapes_names(zoo, folder, tmp_path):
    folder = folder.rename(tmp_path / "<script src=x>")
    assert zoo("run", folder, *SHORT, "--report", tmp_path / "page.html")[0] == 0
    tags, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed((tmp_path / "page.html").read_text())
    assert not [tag for tag, attrs in tags if tag == "script" or {"src", "href"} & attrs.keys()]
    marks = [attrs["xlink:href"] for _, attrs in tags if "xlink:href" in attrs]
    assert all(mark.startswith("#") for mark in marks)
    stages, tokens = 2 * 2, 12 + 8 + 2 * 4
    assert sum(tag == "use" and "fill" in a.get("style", "") for tag, a in tags) >= stages + tokens
    assert "the loop never ran three times or more" in (tmp_path / "page.html").read_text()
    assert (
        "cannot write the report"
        in zoo("run", folder, *SHORT, "--report", tmp_path / "no/p.html")[2]
    )
