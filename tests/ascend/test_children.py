"""PyPTO's child processes, and importing PyPTO."""

import errno
import gc
import os
import resource
import signal
import socket
import subprocess
import sys
import time
import weakref

import pytest
import torch

import zoo_core
from zoo_ascend.graph import child
from zoo_ascend.graph.child import run_in_child, run_in_children
from zoo_core import ZooError

# isort: split
import pypto


def doubling():
    @pypto.frontend.jit()
    def double(x: pypto.Tensor([8, 32], pypto.DT_FP32), out: pypto.Tensor([8, 32], pypto.DT_FP32)):
        pypto.set_vec_tile_shapes(8, 32)
        out[:] = x * 2.0

    return double


def launch_one():
    out = torch.zeros(8, 32)
    zoo_core.launch(doubling(), torch.ones(8, 32), out, platform="emu")
    return out.unique().tolist()


def test_a_crash_becomes_a_message():
    with pytest.raises(ZooError, match="while falling: it crashed with SIGKILL"):
        run_in_child(lambda _: os.kill(os.getpid(), signal.SIGKILL), "falling")


def test_a_child_runs_none_of_the_parents_finalisers(tmp_path):
    def garbage():
        pass

    gc.collect()
    garbage.cycle = garbage
    weakref.finalize(garbage, lambda: (tmp_path / str(os.getpid())).touch())
    del garbage
    run_in_child(lambda _: gc.collect(), "collecting")
    gc.collect()
    assert gc.isenabled()
    assert [path.name for path in tmp_path.iterdir()] == [str(os.getpid())]


def test_a_hang_is_stopped(monkeypatch, tmp_path):
    monkeypatch.setenv("ZOO_PYPTO_TIMEOUT", "0.3")
    monkeypatch.setenv("ZOO_CACHE_DIR", str(tmp_path))
    with pytest.raises(ZooError, match=r"did not finish waiting within 0\.3 s"):
        run_in_child(lambda _: time.sleep(600), "waiting")
    assert not list((tmp_path / "scratch").iterdir())


def test_a_child_that_uses_up_memory_is_stopped(monkeypatch):
    monkeypatch.setattr("zoo_ascend.graph.child.available_memory", lambda: 0)
    with pytest.raises(ZooError, match="did not finish waiting before memory ran out"):
        run_in_child(lambda _: time.sleep(600), "waiting")


def test_jobs_run_side_by_side_and_report_in_order(monkeypatch, tmp_path):
    def wait_for_the_second(_):
        while not (tmp_path / "second").exists():
            time.sleep(0.01)
        return "first"

    monkeypatch.setattr(child, "usable_cores", lambda: 2)
    monkeypatch.setattr(child, "available_memory", lambda: 2**40)
    monkeypatch.setenv("ZOO_PYPTO_TIMEOUT", "30")
    jobs = [wait_for_the_second, lambda _: (tmp_path / "second").touch(), lambda _: 1 / 0]
    first, second, third = run_in_children([(job, "working") for job in jobs])
    assert (first, second) == ("first", None)
    assert "division by zero" in str(third)


def test_a_compile_in_the_parent_does_not_hang_a_later_child(monkeypatch):
    def compile_here_then_fork(_):
        kernel = doubling()
        kernel._host_options = {"compile_stage": pypto.CompStage.TENSOR_GRAPH}
        results = []
        for _ in range(2):
            pypto.pypto_impl.DeviceInit()
            kernel.compile([torch.ones(8, 32)] * 2, kernel._cached_signature[0])
            results.append((len(os.listdir("/proc/self/task")) > 1, launch_one()))
        return results

    monkeypatch.setenv("ZOO_PYPTO_TIMEOUT", "30")
    assert run_in_child(compile_here_then_fork, "compiling") == [(True, [2.0])] * 2


def test_a_child_holds_none_of_the_parents_sockets_or_pipes():
    with socket.socket() as listener, open(os.pipe()[0]) as pipe:
        descriptors = listener.fileno(), pipe.fileno()
        held = run_in_child(lambda _: [os.readlink(f"/proc/self/fd/{d}") for d in descriptors], "")
    assert held == [os.devnull] * 2


def test_a_child_starts_with_over_1024_descriptors_open():
    def with_many_open(_):
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 4096), most))
        while os.dup(1) < 1100:
            pass
        return launch_one()

    assert run_in_child(with_many_open, "opening files") == [2.0]


def test_ctrl_c_during_a_fork_is_not_lost():
    def interrupted_in_a_fork_hook(_):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        os.register_at_fork(after_in_parent=lambda: signal.raise_signal(signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            run_in_child(lambda _: time.sleep(5), "waiting")
        with pytest.raises(ChildProcessError):
            os.wait()
        return signal.getsignal(signal.SIGINT) is signal.default_int_handler

    assert run_in_child(interrupted_in_a_fork_hook, "interrupting")


def test_a_cache_that_takes_no_more_bytes_is_named(monkeypatch, tmp_path):
    def with_no_room(_):
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
        return launch_one()

    monkeypatch.setenv("ZOO_CACHE_DIR", str(tmp_path))
    with pytest.raises(ZooError, match=f"cannot write to the cache folder {tmp_path}.*: File too"):
        run_in_child(with_no_room, "filling the disk")


def test_a_read_only_cache_is_named(monkeypatch, tmp_path):
    def refuse(*_):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    (tmp_path / "scratch").mkdir()
    monkeypatch.setenv("ZOO_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("os.mkdir", refuse)  # permissions would not stop root
    with pytest.raises(ZooError, match=f"cache folder {tmp_path}: Read-only"):
        launch_one()


@pytest.mark.parametrize("first", ["zoo_ascend.graph", "pypto"])
def test_importing_leaves_logging_files_and_the_environment_alone(first, tmp_path):
    script = f"""
import logging, os, torch
before = dict(os.environ)
import {first}, zoo_ascend.graph
print(logging.root.level, logging.root.handlers, before == os.environ)
"""
    places = {"HOME": tmp_path, "TMPDIR": tmp_path, "ZOO_CACHE_DIR": tmp_path / "cache"}
    output = subprocess.check_output([sys.executable, "-c", script], env=os.environ | places)
    assert output == b"30 [] True\n"
    pyptos_own = {".pypto", "ascend"} if first == "pypto" else set()
    assert {path.name for path in tmp_path.iterdir()} <= pyptos_own
