import errno
import io
import os
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import psutil
import pytest
import torch
from support.checkpoints import edit_json, save_published
from support.deepseek import TINY_V32

import zoo_core
from zoo_core.host.cache import scratch_dir
from zoo_core.reference import StoredTensors
from zoo_core.reference.spill import Spill
from zoo_runner.checkpoint.reader import SafetensorsCheckpoint


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run deepseek-v3.2 --prompt hi --platform emu", "needs about 1,343.8 GB of memory"),
        ("run qwen3-14b --validate --batch 500 --prompt-len 40000", "GB of memory, and"),
    ],
)
def test_what_cannot_fit_in_memory_is_refused_before_any_download(
    zoo, monkeypatch, tmp_path, arguments, message
):
    from zoo_runner.checkpoint.hub import Repository

    monkeypatch.setattr(Repository, "download", None)
    monkeypatch.setattr(Repository, "small_files", lambda _: tmp_path)
    config = zoo_core.discovery.registry.Registry().named("deepseek-v3.2")[1].config
    monkeypatch.setattr("zoo_runner.execution.source.read_json", lambda _: config)
    status, _, err = zoo(*arguments.split())
    assert status == 2
    assert message in err


def test_what_cannot_fit_on_disk_is_refused(zoo, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=10**9))
    err = zoo("run", "qwen3-14b", "--validate")[2]
    assert "writing synthetic weights needs 4.4 GB" in err
    assert "which has 1.0 GB free" in err


@pytest.mark.parametrize("key", ["num_hidden_layers", "vocab_size", "hidden_size", "head_dim"])
def test_absurd_sizes_are_refused(zoo, folder, key):
    edit_json(folder / "config.json", **{key: 10**12})
    assert f"{key} is 1000000000000" in zoo("run", folder, "--validate")[2]


def test_only_the_experts_reached_are_read_on_both_sides(tmp_path, monkeypatch):
    save_published(tmp_path, TINY_V32, num_hidden_layers=1, first_k_dense_replace=0)
    monkeypatch.setattr("zoo_core.layers.experts._STREAM_ABOVE_BYTES", 0)
    read = {SafetensorsCheckpoint: set(), StoredTensors: set()}
    for side, method in ((SafetensorsCheckpoint, "_at"), (StoredTensors, "_read")):

        def spy(self, place, honest=getattr(side, method), side=side):  # noqa: B008
            if ".experts." in (name := getattr(place, "name", place)):
                read[side].add(name.split(".")[5])
            return honest(self, place)

        monkeypatch.setattr(side, method, spy)
    report = zoo_core.validate(tmp_path, dtype="float32", batch=1, prompt_len=1, decode_steps=1)
    assert report.verdict == "pass"
    assert read[SafetensorsCheckpoint] == read[StoredTensors]
    assert 3 <= len(read[StoredTensors]) <= 6


def start(cache, *arguments):
    command = [sys.executable, "-m", "zoo_core", "run", *map(str, arguments)]
    env = {**os.environ, "ZOO_CACHE_DIR": str(cache), "OMP_NUM_THREADS": "1"}
    restore = lambda: signal.signal(signal.SIGINT, signal.default_int_handler)  # noqa: E731
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env=env, text=True, preexec_fn=restore, **pipes)


@pytest.mark.parametrize(
    "number", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)]
)
def test_an_interrupt_leaves_no_process_or_file(tmp_path, number):
    run = start(tmp_path, "qwen3-14b", "--compile-only")
    while run.poll() is None and not list(tmp_path.glob("scratch/*/output_*")):
        time.sleep(0.01)
    children = psutil.Process(run.pid).children(recursive=True)
    run.send_signal(number)
    _, err = run.communicate()
    assert run.returncode == 128 + number
    assert "Traceback" not in err
    assert all(child.status() == "zombie" for child in psutil.wait_procs(children, 5)[1])
    assert not list((tmp_path / "scratch").iterdir())


@pytest.mark.slow
def test_two_runs_share_a_cache(tiny, tmp_path):
    runs = [start(tmp_path, tiny, "--validate", "--prompt-len", 9) for _ in range(2)]
    assert ["PASS" in run.communicate()[0] for run in runs] == [True, True]


def test_a_killed_runs_files_are_swept_and_a_live_ones_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("ZOO_CACHE_DIR", str(tmp_path))
    with scratch_dir() as live:
        (dead := live.with_name("zoo_dead")).mkdir()
        (dead / ".zoo-scratch").write_text(dead.name)
        for folder in (live, dead):
            os.utime(folder, (0, 0))
        with scratch_dir():
            assert (live.exists(), dead.exists()) == (True, False)


def test_the_memory_estimate_counts_an_indexers_scores(tmp_path, monkeypatch):
    """transformers holds three tensors of [tokens, 32 heads, tokens] in FP32, which is 3.5 GB."""
    save_published(tmp_path, TINY_V32, num_hidden_layers=1, max_position_embeddings=4096)
    monkeypatch.setattr("zoo_core.host.resources.available_memory", lambda: 3 * 10**9)
    with pytest.raises(zoo_core.ZooError, match=r"validating 3,000 tokens needs about 3\.\d GB"):
        zoo_core.validate(tmp_path, batch=1, prompt_len=3000, decode_steps=0)


def test_a_cache_folder_that_fills_up_is_named(tmp_path, monkeypatch):
    class Full(io.BytesIO):
        def write(self, _):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setenv("ZOO_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("tempfile.TemporaryFile", lambda dir: Full())
    with pytest.raises(zoo_core.ZooError, match=f"cache folder {tmp_path}: No space left"):
        Spill().append("rows", torch.ones(2, 2))
