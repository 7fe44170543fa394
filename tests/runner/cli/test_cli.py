import json
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from support.checkpoints import save_byte_tokenizer


def run_process(*arguments, **settings):
    command = [Path(sys.executable).with_name("zoo"), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **settings)


@pytest.mark.parametrize("command", ["--help", "list", "run --help"])
def test_light_commands_import_neither_torch_nor_pypto(command):
    result = run_process(*command.split(), env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0
    assert "typer" in imported
    assert not imported & {"torch", "pypto", "transformers"}


@pytest.mark.slow
def test_a_cold_run_needs_no_compiler_or_hub_and_leaves_nothing_behind(tmp_path):
    home, work, cache = (tmp_path / name for name in ("home", "work", "my cache; $x"))
    home.mkdir()
    work.mkdir()
    env = {"PATH": "", "HOME": str(home), "ZOO_CACHE_DIR": str(cache), "HF_HUB_OFFLINE": "1"}
    arguments = ("run", "SmolLM2-135M", "--validate", "--layers", 1, "--prompt-len", 9)
    result = run_process(*arguments, "--platform", "emu", cwd=work, env=env)
    assert result.returncode == 0, result.stderr
    assert "synthetic (seed 0), not trained" in result.stdout
    assert "num_hidden_layers: 1, in place of 30" in result.stdout
    assert "were not judged" in result.stdout
    assert [*home.iterdir(), *work.iterdir(), *(cache / "scratch").iterdir()] == []


def test_list(zoo):
    models = {model["name"]: model["plugin"] for model in json.loads(zoo("list", "--json")[1])}
    assert models["qwen3-14b"] == "zoo-qwen3"
    assert models["smollm2-135m"] == "zoo-llama"
    assert "Qwen/Qwen3-32B" in zoo("list")[1]


def test_info(zoo):
    info = json.loads(zoo("info", "QWEN3-14B", "--json")[1])
    assert (info["name"], info["layers"]) == ("qwen3-14b", {"decoder": 40})
    assert info["cache_bytes_per_token"] == 40 * 2 * 8 * 128 * 2
    assert "14,768,307,200" in zoo("info", "qwen3-14b")[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run qwen3-14 --validate", "Did you mean qwen3-14b"),
        ("run qwen3-14b", "exactly one of"),
        ("run qwen3-14b --validate --prompt hi", "exactly one of"),
        ("run qwen3-14b --validate --compile-only", "exactly one of"),
        ("run qwen3-14b --validate --dump-passes x", "--dump-passes goes with --compile-only"),
        ("run qwen3-14b --validate --temperature 1", "--temperature goes with --prompt"),
        ("run qwen3-14b --validate --layers 41", "layers must be from 1 to 40"),
        ("run qwen3-14b --validate --layers 0", "--layers"),
        ("run qwen3-14b --validate --prompt-len 50000", "context limit of 40960"),
        ("run qwen3-14b --validate --weights ./nowhere", "there is no folder './nowhere'"),
        ("run qwen3-14b --validate --revision main", "only to weights from the hub"),
        ("run qwen3-14b --validate --platform emu --device 1", "uses none"),
        ("run qwen3-14b --prompt hi --top-p 2", "top_p must be"),
        ("profile qwen3-14b --context 99999", "context must be from 1 to 40960"),
    ],
)
def test_bad_input_exits_2_with_its_cause(zoo, arguments, message):
    status, out, err = zoo(*arguments.split())
    assert (status, out) == (2, "")
    assert message in err


def test_another_familys_weights_are_refused(zoo, tiny):
    assert "model_type 'qwen3'" in zoo("run", "smollm2-135m", "--weights", tiny, "--validate")[2]


@pytest.mark.slow
def test_an_unreachable_hub_points_to_weights():
    env = {**os.environ, "HF_HUB_OFFLINE": "1"}
    result = run_process("run", "nobody/nothing", "--prompt", "hi", env=env)
    assert result.returncode == 2
    assert result.stderr.count("\n") == 1
    assert "--weights" in result.stderr


def test_an_unexpected_error_is_not_a_failed_validation(zoo, tiny, monkeypatch):
    monkeypatch.delenv("ZOO_DEBUG", raising=False)
    monkeypatch.setattr("zoo_core.reference.streaming.empty_model", lambda *_: 1 / 0)
    status, _, err = zoo("run", tiny, "--validate", "--prompt-len", 3)
    assert status == 2
    assert "ZeroDivisionError" in err


def test_users_text_stays_text(zoo):
    err = zoo("info", "[bold]x\x1b[2J")[2]
    assert "[bold]x" in err
    assert "\x1b[2J" not in err
    assert "\x1b" not in zoo("info", "/[/red]\x1b]0;title\x07")[2]


def test_a_prompt_with_and_without_a_template(zoo, folder):
    save_byte_tokenizer(folder)
    assert "--raw" in zoo("run", folder, "--prompt", "hi")[2]
    status, out, _ = zoo("run", folder, "--prompt", "hi", "--raw", "--max-tokens", 3, "--json")
    assert (status, len(json.loads(out)["token_ids"])) == (0, 3)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_prompt_and_tokenizer_files_as_other_editors_save_them(zoo, folder, encoding):
    save_byte_tokenizer(folder, "<\n{{ messages[0].content }}>")
    options = ("--max-tokens", 8, "--json")
    expected = zoo("run", folder, "--prompt", "café\nnoir", *options)[1]
    (folder / "prompt.txt").write_text("café\nnoir\n")
    for name in ("prompt.txt", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        text = (folder / name).read_text()
        (folder / name).write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert zoo("run", folder, "--prompt-file", folder / "prompt.txt", *options)[:2] == (0, expected)
    (folder / "prompt.txt").write_bytes("café".encode("cp1252"))
    assert "not UTF-8 at byte 3" in zoo("run", folder, "--prompt-file", folder / "prompt.txt")[2]


def test_doctor_runs_a_kernel_and_gives_each_fix(zoo, monkeypatch):
    monkeypatch.delenv("ASCEND_HOME_PATH", raising=False)
    status, out, _ = zoo("doctor", "--json")
    found = json.loads(out)
    assert (status, found["versions"]["pypto"], found["versions"]["cann"]) == (
        0,
        version("pypto"),
        None,
    )
    assert [platform["works"] for platform in found["platforms"].values()] == [True, True, False]
    assert "install CANN" in found["platforms"]["npu"]["fix"]
    monkeypatch.setattr("zoo_ascend.emu.Emu.run_alone", lambda *_: None)
    assert "emu: does not work: a small kernel gave wrong values" in zoo("doctor")[1]


def test_doctor_knows_the_other_pypto(tmp_path):
    (tmp_path / "pypto/language").mkdir(parents=True)
    (tmp_path / "pypto/__init__.py").touch()
    result = run_process("doctor", env={**os.environ, "PYTHONPATH": str(tmp_path)})
    assert result.returncode == 2
    assert "is the other project named pypto" in result.stdout


@pytest.mark.parametrize("name", ["", "../up", "My Model", "3b", "a--b", "x\n", "core", "qwen3"])
def test_new_plugin_refuses_a_bad_name(zoo, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    assert zoo("new-plugin", name)[0] == 2
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("name", ["core", "zoo-ascend", "runner"])
def test_new_plugin_refuses_the_names_of_zoos_own_packages(zoo, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    status, _, error = zoo("new-plugin", name)
    assert (status, "one of zoo's own packages" in error) == (2, True)


def test_new_plugin_never_overwrites(zoo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert zoo("new-plugin", "mine")[0] == 0
    (tmp_path / "zoo-mine/README.md").write_text("my notes")
    assert "zoo-mine already exists" in zoo("new-plugin", "mine")[2]
    assert (tmp_path / "zoo-mine/README.md").read_text() == "my notes"
