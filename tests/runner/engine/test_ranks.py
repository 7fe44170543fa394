"""Several devices. Each plugin's conformance tests compare 2 and 4 ranks with transformers."""

import json
import os
import signal
import subprocess
import sys
from contextlib import closing
from functools import partial
from unittest.mock import patch

import psutil
import pytest
import torch
from support.checkpoints import random_ids, save_published, transformers_greedy
from support.deepseek import TINY_V4, TINY_V32
from support.serving import in_a_process, in_a_thread

import zoo_core
from zoo_core.reference import StoredTensors


def test_generation_and_then_a_rank_that_dies(tiny, tmp_path, monkeypatch):
    """The plugin is its package's second entry point, which every rank must find."""
    info = tmp_path / "both-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: both\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[zoo]\nfirst = both_a\nsecond = both_b\n")
    (tmp_path / "both_a.py").write_text("from zoo_llama import *")
    (tmp_path / "both_b.py").write_text("from zoo_qwen3 import *")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    others = set(psutil.Process().children())
    model = zoo_core.load(tiny, None, "emu", "float32", tensor_parallel_size=2, plugin="both")
    (rank,) = set(psutil.Process().children()) - others
    prompts = [random_ids(130), [5]]
    completions = model.generate(prompts, 4, ignore_eos=True)
    assert [c.token_ids for c in completions] == transformers_greedy(tiny, prompts, 4)
    rank.kill()
    with pytest.raises(zoo_core.ZooError, match="rank 1 of 2 died, with signal SIGKILL"):
        model.generate(prompts)


@pytest.mark.slow
def test_the_default_validation_passes_on_two_ranks(tiny):
    report = zoo_core.validate(tiny, None, "emu", tensor_parallel_size=2)
    assert (report.verdict, report.races) == ("pass", [])
    assert report.engine.replayed_steps > 0


@pytest.mark.slow
def test_w8a8_across_ranks_equals_a_reference_that_rounds_each_shard(tiny):
    def errors():
        report = zoo_core.validate(tiny, None, "emu", "float32", **options, tensor_parallel_size=2)
        return [c._row_errors for c in report.checks if c.stage in ("attention", "mlp")]

    options = {"quantization": "w8a8", "prompt_len": 20, "batch": 1}
    assert torch.tensor(errors()).median(1).values.max() < 1e-5
    with patch.object(StoredTensors, "input_shards", return_value=1):
        assert torch.tensor(errors()).median(1).values.min() > 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    "config", [TINY_V32, pytest.param(TINY_V4, marks=pytest.mark.slow)], ids=["v3.2", "v4"]
)
def test_mtp_in_w8a8_across_ranks_behind_the_server_equals_generate(tmp_path, config):
    sizes = {"vocab_size": 5, "num_hidden_layers": 1, "num_nextn_predict_layers": 1}
    save_published(tmp_path, config, speculative="mtp", **sizes)
    options = {"dtype": "float32", "quantization": "w8a8", "speculative": "mtp", "platform": "emu"}
    load = partial(zoo_core.load, tmp_path, tensor_parallel_size=2, **options)
    prompt = random_ids(130, vocabulary=5)
    with closing(load()) as one:
        (expected,) = one.generate([prompt], 24, 2.0, True, seed=1)
    assert 0 < expected.accepted < expected.drafted
    body = {"prompt": prompt, "max_tokens": 24, "temperature": 2, "seed": 1, "ignore_eos": True}
    with closing(load()) as two, in_a_thread(two._engine) as server:
        answers = [server.http.post("/v1/completions", json=body).json() for _ in range(2)]
        assert server.metric("zoo_tokens_total", kind="accepted") == 2 * expected.accepted
    assert [a["choices"][0]["token_ids"] for a in answers] == [expected.token_ids] * 2
    assert answers[1]["usage"]["prompt_tokens_details"]["cached_tokens"] == 128


@pytest.mark.slow
def test_an_idle_server_ends_when_a_rank_dies(tiny):
    with in_a_process(tiny, "--platform", "emu", "--tensor-parallel-size", 2) as (process, client):
        assert len(client.api.completions.create(model="", prompt=[5, 6]).choices[0].token_ids) > 0
        psutil.Process(process.pid).children()[0].send_signal(signal.SIGKILL)
        _, err = process.communicate(timeout=120)
    assert process.returncode == 2
    assert "error: rank 1 of 2 died" in err


@pytest.mark.slow
def test_under_torchrun(tiny):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    launcher += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    run = ["-m", "zoo_core", "run", tiny, "--validate", "--json", "--platform=emu", "--layers=1"]
    command = [sys.executable, *launcher, *run, "--prompt-len=9", "--tensor-parallel-size=2"]
    output = subprocess.check_output(command, env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"})
    report = json.loads(output)
    assert (report["verdict"], report["tensor_parallel_size"]) == ("pass", 2)


@pytest.mark.parametrize("model", ["qwen3-14b", "deepseek-v3.2", "deepseek-v4-flash", "qwen3.5-4b"])
def test_a_size_that_does_not_divide_the_model_is_refused_at_once(zoo, monkeypatch, model):
    monkeypatch.setattr("zoo_runner.validation.cases.setup.write_synthetic", None)
    status, _, err = zoo("run", model, "--validate", "--tensor-parallel-size", 3)
    assert status == 2
    assert "--tensor-parallel-size 3 does not divide" in err


def test_info_gives_each_ranks_share_and_the_cards_needed(zoo):
    def info(*arguments):
        return json.loads(zoo("info", *arguments, "--json")[1])

    whole, quarter = info("qwen3-32b"), info("qwen3-32b", "--tensor-parallel-size", 4)
    ends = 2 * 151936 * 5120 * 2  # they stay on the first rank
    assert quarter["weight_bytes"] - ends == pytest.approx((whole["weight_bytes"] - ends) / 4, 1e-3)
    assert quarter["cache_bytes_per_token"] * 4 == whole["cache_bytes_per_token"]
    assert (whole["cards"], info("qwen3-32b", "--quantization", "w8a8")["cards"]) == (2, 1)


def test_info_counts_cards_for_what_it_is_told_to_assume(zoo):
    def cards(*arguments):
        return json.loads(zoo("info", "qwen3-0.6b", *arguments, "--json")[1])["cards"]

    # The weights take 1.19 GB, and 1,024 tokens take 0.117 GB, of 90% of a card less 4.8 GB.
    small = "--context=1024", "--card-gb=7.35"
    assert [cards(*small, f"--sequences={n}") for n in (5, 6, 10**4)] == [1, 2, None]
    out = " ".join(zoo("info", "qwen3-0.6b", *small, "--sequences=6")[1].split())
    assert "assumed 6 sequences of 1,024 tokens, in 90% of each card" in out
    assert "7.35 GB cards needed 2" in out
    assert "room on 1 card 5 sequences" in out
    for bad in ("--context=40961", "--sequences=0", "--card-gb=nan", "--card-gb=0"):
        status, _, err = zoo("info", "qwen3-0.6b", bad)
        assert (status, bad.partition("=")[0] in err) == (2, True)
