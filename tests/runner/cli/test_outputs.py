"""A file or a folder that an option names is replaced only if zoo wrote it."""

import errno
import os
from pathlib import Path

import pytest
from matplotlib.figure import Figure

from zoo_core import ZooError
from zoo_core.host.outputs import OutputFile
from zoo_runner.profiling import plots


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("run MODEL --validate --report FILE", "thesis.html"),
        ("run MODEL --validate --save-data FOLDER", "inputs.safetensors"),
        ("run MODEL --validate --save-data FOLDER", "manifest.json"),
        ("run MODEL --validate --dump FOLDER", "launch.json"),
        ("run MODEL --compile-only --dump-passes FOLDER", "notes"),
        ("run MODEL --compile-only --dump-code FOLDER", "notes"),
        ("profile MODEL --trace FOLDER", "notes"),
        ("profile MODEL --plot FILE", "photo.png"),
        ("tune MODEL --output FILE", "package.json"),
        ("doctor --card --report FILE", "package.json"),
        ("new-plugin mine", "README.md"),
    ],
)
def test_a_users_file_stays(zoo, tiny, tmp_path, monkeypatch, command, name):
    monkeypatch.setattr("zoo_runner.cli.self_test.require_a_card", lambda: None)
    monkeypatch.setattr("zoo_runner.cli.self_test.card_name", str)
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "zoo-mine").mkdir()
    (file := folder / name).write_text('{"version": 1}')
    places = {"MODEL": tiny, "FOLDER": folder, "FILE": file}
    status, _, err = zoo(*(places.get(word, word) for word in command.split()))
    assert (status, "zoo-mine" in err) == (2, True), err
    assert (os.listdir(folder), file.read_text()) == ([name], '{"version": 1}')


@pytest.mark.parametrize("suffix", ["png", "svg", "pdf"])
def test_a_plot_replaces_an_earlier_one_and_no_other_figure(tmp_path, suffix):
    path = tmp_path / f"plot.{suffix}"
    plots._save(Figure(), "first", path)
    first = path.read_bytes()
    plots._save(Figure(), "second", path)
    assert path.read_bytes() != first
    Figure().savefig(path)
    with pytest.raises(ZooError, match="was not written by --plot"):
        plots.check_destination(path)


@pytest.mark.parametrize("suffix", ["png", "svg"])
def test_a_plot_of_the_second_release_is_known(tmp_path, suffix):
    (figure := Figure()).suptitle("a model: decode (simulated)")
    figure.savefig(path := tmp_path / f"plot.{suffix}", dpi=110)
    plots._save(Figure(), "new", path)
    assert b"zoo profile" in path.read_bytes()


def test_a_link_an_empty_file_and_a_device_are_written_through(tmp_path):
    (target := tmp_path / "target").touch(0o640)
    (link := tmp_path / "link").symlink_to(target)
    for content in (b"ours 1", b"ours 2"):
        OutputFile(link, "--out", b"ours").write(content)
    assert (link.is_symlink(), target.read_bytes()) == (True, b"ours 2")
    assert target.stat().st_mode & 0o777 == 0o640
    reading, writing = os.pipe()
    OutputFile(Path(f"/dev/fd/{writing}"), "--out", b"ours").write(b"piped")
    assert os.read(reading, 9) == b"piped"
    os.close(reading)
    os.close(writing)


def test_a_full_disk_leaves_the_earlier_file_whole(tmp_path, monkeypatch):
    def half(path, content):
        path.write_text(content[:2].decode())
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    (output := OutputFile(tmp_path / "out", "--out", b"ours")).write(b"ours 1")
    monkeypatch.setattr(Path, "write_bytes", half)
    with pytest.raises(ZooError, match="No space left"):
        output.write(b"ours 2")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["ours 1"]
