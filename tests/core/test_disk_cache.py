"""What is kept between runs: it is never stale, and never grows past its limit."""

import errno
import json
import os
import shutil
import time
from pathlib import Path

import pytest

import zoo_core
from zoo_core.host.cache import scratch_dir
from zoo_core.host.disk_cache import cached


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
