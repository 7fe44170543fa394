"""Groups of ranks that each serve their own requests, and share the routed experts."""

import json
from contextlib import closing
from functools import partial

import psutil
import pytest
import torch
from support.checkpoints import TINY_QWEN3_MOE, random_ids, save_published
from support.deepseek import TINY_V4
from support.serving import finish, in_a_process

import zoo_core
from zoo_runner.engine.groups import Schedulers
from zoo_runner.engine.memory import PYPTO_BYTES, USABLE_SHARE
from zoo_runner.engine.request import Request
from zoo_runner.engine.sampling import Sampling
from zoo_runner.engine.scheduler import Scheduler

slow = pytest.mark.slow
QWEN = TINY_QWEN3_MOE | {"vocab_size": 5}
V4 = TINY_V4 | {"vocab_size": 5, "num_hidden_layers": 2, "compress_ratios": [128, 4, 0]}
V4 |= {"num_hash_layers": 1}
SAMPLING = {"temperature": 2, "seed": 1, "logprobs": 0}
PROMPTS = [random_ids(length, seed=length, vocabulary=5) for length in (130, 9, 1)]


def assert_same(requests, expected):
    for request, other in zip(requests, expected, strict=True):
        assert request.error is None
        assert (request.tokens, request.accepted) == (other.tokens, other.accepted)
        logprobs = [torch.tensor([e.logprob for e in r.logprobs]) for r in (request, other)]
        torch.testing.assert_close(*logprobs, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("config", "ranks", "options"),
    [
        pytest.param(QWEN, 1, {}, id="qwen 2x1", marks=slow),
        pytest.param(QWEN, 2, {"quantization": "w8a8"}, id="qwen 2x2 w8a8", marks=slow),
        pytest.param(V4, 1, {"speculative": "mtp"}, id="v4 2x1 mtp", marks=slow),
        pytest.param(V4, 2, {"speculative": "mtp"}, id="v4 2x2 mtp", marks=slow),
    ],
)
def test_two_groups_equal_one_until_a_rank_dies(tmp_path, config, ranks, options):
    save_published(tmp_path, config, speculative=options.get("speculative"))
    load = partial(zoo_core.load, tmp_path, None, "emu", "float32", tensor_parallel_size=ranks)
    with closing(load(**options)) as one:
        one._engine.reserve(4, 3)
        expected = finish(one._engine, PROMPTS, 10, **SAMPLING)
        logits = one.logits(PROMPTS[1])
    if "speculative" in options:
        assert 0 < sum(r.accepted for r in expected) < sum(r.drafted for r in expected)
    others = set(psutil.Process().children())
    with closing(load(data_parallel_size=2, **options)) as model:
        engine = model._engine
        engine.reserve(2, 3)  # the first prompt alone fills a group's cache
        requests = finish(engine, PROMPTS[::-1], 10, **SAMPLING)
        assert_same(requests, expected[::-1])
        assert [request.group for request in requests] == [0, 1, 0]
        assert engine.executor.graph_runner.replayed > 0
        # Each group then works while the other is idle. A prompt goes where its prefix is.
        engine.reserve(4, 3)
        assert [r.group for r in finish(engine, [[1], PROMPTS[0]], 1)] == [0, 1]
        (again,), (alone,) = (finish(engine, [p], 10, **SAMPLING) for p in PROMPTS[:2])
        assert_same([again, alone], expected[:2])
        assert (again.group, again.reused, alone.group) == (1, 128, 0)
        torch.testing.assert_close(model.logits(PROMPTS[1]), logits, atol=1e-4, rtol=0)
        last = max(set(psutil.Process().children()) - others, key=lambda p: p.cmdline()[-1])
        last.kill()
        with pytest.raises(zoo_core.ZooError, match=f"rank {2 * ranks - 1} of {2 * ranks} died"):
            model.generate([[1]])


@slow
def test_the_server_fills_both_caches_and_ends_when_a_rank_dies(tmp_path):
    save_published(tmp_path, QWEN, num_hidden_layers=1)
    prompts = [random_ids(length, seed=length, vocabulary=5) for length in (100, 101)]
    expected = zoo_core.load(tmp_path, None, "emu", "float32").generate(prompts, 8, ignore_eos=True)
    options = "--platform=emu", "--dtype=float32", "--data-parallel-size=2", "--cache-tokens=128"
    with in_a_process(tmp_path, *options) as (process, client):
        body = {"prompt": prompts, "max_tokens": 8, "temperature": 0, "ignore_eos": True}
        choices = client.http.post("/v1/completions", json=body).json()["choices"]
        assert [c["token_ids"] for c in choices] == [c.token_ids for c in expected]
        assert client.metric("zoo_cache_pages") == 2
        assert client.metric("zoo_graph_replays_total") > 0
        psutil.Process(process.pid).children()[0].kill()
        _, err = process.communicate(timeout=120)
    assert (process.returncode, "error: rank 1 of 2 died" in err) == (2, True)


def test_requests_go_to_the_group_with_the_least_work():
    groups = Schedulers([Scheduler(8, 8, drafting=False) for _ in range(3)])
    sizes = (300, 10, 140, 10, 10, 10)
    requests = [Request([1] * size, Sampling(max_tokens=1), size + 1, (), None) for size in sizes]
    for request in requests:
        groups.add(request)
    assert [request.group for request in requests] == [0, 1, 2, 1, 1, 2]
    groups.remove(requests[2])
    assert {*groups.plan()} == {*requests} - {requests[2]}


def test_info_shows_the_room_gained(zoo, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(V4))
    card_gb = (PYPTO_BYTES + 0.2e9) / USABLE_SHARE / 1e9  # a small cache, so that it is the limit
    model, groups = ("info", tmp_path, f"--card-gb={card_gb}"), "--data-parallel-size=2"
    whole, split = (
        json.loads(zoo(*model, size, "--json")[1]) for size in ("--tensor-parallel-size=2", groups)
    )
    assert split["room_in_one_group"] == whole["room"] > 0
    assert split["room"] == pytest.approx(2 * whole["room"], 0.02)
    assert f"{whole['room']:,} without data" in zoo(*model, groups)[1]
    status, _, err = zoo(*model, "--data-parallel-size=3")
    assert status == 2
    assert "--data-parallel-size times --tensor-parallel-size = 3 does not divide" in err
