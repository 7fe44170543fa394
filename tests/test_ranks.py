"""Several devices. Each plugin's conformance tests compare 2 and 4 ranks with transformers."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest
from support.checkpoints import random_ids, transformers_greedy
from support.serving import in_a_process

import zoo_core


def test_generation_and_then_a_rank_that_dies(tiny):
    others = set(psutil.Process().children())
    model = zoo_core.load(tiny, platform="emu", dtype="float32", tensor_parallel_size=2)
    (rank,) = set(psutil.Process().children()) - others
    prompts = [random_ids(130), [5]]
    completions = model.generate(prompts, 4, ignore_eos=True)
    assert [c.token_ids for c in completions] == transformers_greedy(tiny, prompts, 4)
    rank.kill()
    with pytest.raises(zoo_core.ZooError, match="rank 1 of 2 died, with signal SIGKILL"):
        model.generate(prompts)


def test_an_idle_server_ends_when_a_rank_dies(tiny):
    with in_a_process(tiny, "--platform", "emu", "--tensor-parallel-size", 2) as (process, client):
        assert len(client.api.completions.create(model="", prompt=[5, 6]).choices[0].token_ids) > 0
        psutil.Process(process.pid).children()[0].send_signal(signal.SIGKILL)
        _, err = process.communicate(timeout=120)
    assert process.returncode == 2
    assert "error: rank 1 of 2 died" in err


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
    monkeypatch.setattr("zoo_core.validation.setup.write_synthetic", None)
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
