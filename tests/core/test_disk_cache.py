"""What is kept between runs: it is never stale, and never grows past its limit."""

import errno
import json
import os
import shutil
import sys
import time
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest
from support.checkpoints import TINY_QWEN3

import zoo_core
from zoo_core.discovery.registry import Registry
from zoo_core.host.cache import scratch_dir
from zoo_core.host.disk_cache import cached
from zoo_runner.validation.expected import provenance


@pytest.fixture
def made(monkeypatch, tmp_path):
    """Gets a folder of 1 MB, and says whether it had to be made."""
    monkeypatch.setenv("ZOO_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("ZOO_CACHE_LIMIT", "2.5MB")

    def get(key, size=10**6, then=lambda folder: None):
        calls = []
        with cached(key, lambda to: calls.append((to / "data").write_bytes(bytes(size)))) as folder:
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


def entries(tmp_path):
    return sorted(tmp_path.glob("cache/kept/*/data"))


@pytest.mark.parametrize(("limit", "left"), [("0", 0), ("0.5MB", 0), ("1.5MB", 1)])
@pytest.mark.parametrize("key", ["a", "new"])
def test_a_lowered_limit_holds_at_once(made, monkeypatch, tmp_path, limit, left, key):
    assert [made("a"), made("b")] == [True, True]
    monkeypatch.setenv("ZOO_CACHE_LIMIT", limit)
    made(key)
    assert len(entries(tmp_path)) == left


def test_damage_that_keeps_a_files_size_and_time_is_found(made, tmp_path):
    made("a")
    (file,) = entries(tmp_path)
    before = file.stat()
    file.write_bytes(b"\1" + bytes(before.st_size - 1))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert [made("a"), made("a")] == [True, False]


@pytest.mark.parametrize("text", ["", "{}", "[1]", '{"data": [1]}', '{"../../mine": [1, 2]}'])
def test_an_entry_with_a_damaged_manifest_is_made_again(made, tmp_path, text):
    made("a")
    (mine := tmp_path / "cache/mine").write_text("mine")
    entries(tmp_path)[0].with_name("kept.json").write_text(text)
    assert [made("a"), made("a"), mine.exists()] == [True, False, True]


def test_a_users_files_in_the_cache_folder_stay(made, monkeypatch, tmp_path):
    made("a")
    cache, entry = tmp_path / "cache", entries(tmp_path)[0].parent
    shutil.copytree(entry, cache / "kept/my copy")
    (cache / "kept" / ("1" * 64)).symlink_to("my copy")
    with scratch_dir() as folder:
        shutil.copytree(folder, cache / "scratch/zoo copy")
    names = ["scratch/thesis/1", "scratch/tmpabcd1234/1", "scratch/zoo/1", "scratch/1", "kept/1"]
    names += ["kept/photos/1", f"kept/{'0' * 64}/1", f"kept/{entry.name}/notes"]
    for file in (cache / name for name in names):
        file.parent.mkdir(exist_ok=True)
        file.write_bytes(bytes(10**6))
    theirs = {*cache.glob("*/*copy/*"), *(cache / name for name in names)}
    for path in cache.glob("*/*"):
        os.utime(path, (0, 0))
    assert [made(key) for key in "bcb"] == [True, True, False]  # nor do they count
    monkeypatch.setenv("ZOO_CACHE_LIMIT", "0")
    made("d")
    assert {path for path in cache.rglob("*") if path.is_file()} == theirs | {
        cache / "kept/.zoo-usage"
    }


def test_an_entry_of_format_1_is_evicted(made, tmp_path):
    made("a", size=1)
    (old := tmp_path / "cache/kept" / ("a" * 64)).mkdir()
    (old / "weights").write_bytes(bytes(2 * 10**6))
    (old / "kept.json").write_text(json.dumps({"weights": [2 * 10**6, time.time_ns()]}))
    assert [made("b"), made("b"), old.exists()] == [True, False, False]


def test_adding_an_entry_seldom_reads_the_others(made, monkeypatch):
    reads, read_bytes = [], Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: reads.append(path) or read_bytes(path))
    for key in range(400):  # twice what fits
        with cached(key, lambda folder: (folder / "data").write_text("[]")):
            pass
    assert len(reads) < 10 * 400


@pytest.mark.parametrize("number", [errno.EACCES, errno.ENOSPC])
def test_a_cache_that_cannot_be_written_is_named_and_still_read(made, monkeypatch, number):
    def refuse(path, *_, **__):
        raise OSError(number, os.strerror(number), path)

    made("a")
    for name in ("mkdir", "utime"):
        monkeypatch.setattr(os, name, refuse)  # permissions would not stop root
    assert not made("a")
    with pytest.raises(zoo_core.ZooError, match=f"the cache folder .*: {os.strerror(number)}"):
        made("b")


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
