"""What is kept between runs: it is never stale, and never grows past its limit."""

import os
import sys
import time
from importlib.metadata import EntryPoint

import pytest
from support.checkpoints import TINY_QWEN3

import zoo_core
from zoo_core.discovery.registry import Registry
from zoo_core.host.kept import kept
from zoo_runner.validation.expected import provenance


@pytest.fixture
def made(monkeypatch, tmp_path):
    """Gets a folder of 1 MB, and says whether it had to be made."""
    monkeypatch.setenv("ZOO_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("ZOO_CACHE_LIMIT", "2.5MB")

    def get(key, size=10**6, then=lambda folder: None):
        calls = []
        with kept(key, lambda to: calls.append((to / "data").write_bytes(bytes(size)))) as folder:
            then(folder)
            assert (folder / "data").exists()
        time.sleep(0.01)  # files' times are coarse
        return bool(calls)

    return get


def test_the_least_recently_used_folder_makes_room(made):
    assert [made(key) for key in "abacab"] == [True, True, False, True, False, True]


def test_a_folder_past_the_limit_is_used_once_and_displaces_nothing(made):
    assert [made("a"), made("big", 3 * 10**6), made("big", 3 * 10**6), made("a")] == [1, 1, 1, 0]


def test_a_folder_in_use_stays_and_one_that_changed_is_made_again(made):
    assert made("a", then=lambda _: [made(key) for key in "bcd"])
    assert not made("a", then=lambda folder: (folder / "data").write_text("cut short"))
    assert made("a")


def test_a_limit_that_is_no_size_is_named(made, monkeypatch):
    monkeypatch.setenv("ZOO_CACHE_LIMIT", "plenty")
    with pytest.raises(zoo_core.ZooError, match=r"ZOO_CACHE_LIMIT .* not 'plenty'"):
        made("a")


FILES = {
    "__init__.py": f"""
import zoo_core

_model = zoo_core.ModelHooks("zoo_qwen3.model:decoder")
checkpoint_layout, build_kernels = _model.checkpoint_layout, _model.build_kernels
load_weights, runner_for = _model.load_weights, _model.runner_for

@zoo_core.hookimpl
def list_models():
    models = [zoo_core.NamedModel(name="kept", config={TINY_QWEN3!r})]
    return zoo_core.Family(model_types=["qwen3"], models=models)

@zoo_core.hookimpl
def reference_forward(folder, sequences, layers):
    from zoo_kept.reference import reference
    return reference(folder, sequences, layers)
""",
    "reference.py": """
from zoo_core.reference import StoredTensors, pre_norm_reference, streamed_model
from zoo_kept import (
    helper,
)

def reference(folder, sequences, layers):
    helper.runs.append(layers)
    return pre_norm_reference(streamed_model(StoredTensors(folder), layers), sequences)
""",
    "helper.py": "runs = []\n",
    "kernels.py": "",
}


@pytest.fixture
def plugin(monkeypatch, tmp_path):
    """Saves one of a plugin's files, as if before this process started."""
    (package := tmp_path / "zoo_kept").mkdir()

    def save(name, extra="", before_the_start=True):
        (package / name).write_text(FILES[name] + extra)
        if before_the_start:
            os.utime(package / name, (0, 0))

    for name in FILES:
        save(name)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("ZOO_CACHE_DIR", str(tmp_path / "cache"))
    points = [EntryPoint("kept", "zoo_kept", "zoo")]
    monkeypatch.setattr("zoo_runner.execution.source.Registry", lambda: Registry(points))
    monkeypatch.setattr("zoo_runner.validation.run._versions", lambda source: {})
    yield save
    for name in [name for name in sys.modules if name.startswith("zoo_kept")]:
        del sys.modules[name]


def validated(**options):
    report = zoo_core.validate("kept", layers=1, prompt_len=3, batch=1, decode_steps=0, **options)
    assert report.verdict == "pass"
    return report


def test_a_reference_is_kept_until_its_own_code_or_input_changes(plugin):
    def runs(**options):
        validated(**options)
        return len(sys.modules["zoo_kept.helper"].runs)

    assert runs() == 1
    plugin("kernels.py", "# edited", before_the_start=False)
    assert runs() == 1
    assert runs(seed=1) == 2
    plugin("helper.py", "# edited")
    assert runs() == 3
    plugin("helper.py", "# edited", before_the_start=False)  # what runs is no longer on disk
    assert runs() == 4


def test_a_cache_whose_files_hold_other_json_is_made_again(plugin, tmp_path):
    clean = validated()
    files = [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]
    assert files
    for path in files:
        path.write_text('{"other": [1, 2]}')
    assert validated().checks == clean.checks
    assert len(sys.modules["zoo_kept.helper"].runs) == 2


def test_goldens_say_when_the_reference_or_transformers_changed(plugin, tmp_path, monkeypatch):
    data = tmp_path / "data"
    validated(save_data=data)
    plugin("kernels.py", "# edited")
    assert validated(golden_data=data).warnings == []
    plugin("reference.py", "# edited")
    monkeypatch.setattr("zoo_runner.validation.expected.goldens.version", lambda name: "9.9")
    older, changed = validated(golden_data=data).warnings
    assert f"transformers {provenance.version('transformers')}, and this is 9.9" in older
    assert "reference has changed" in changed
