"""Decode steps that are recorded and replayed, and the server's warm-up."""

import pytest
import torch
from support.checkpoints import TINY_QWEN3_5, random_ids, save_published, transformers_greedy
from support.deepseek import TINY_V4, TINY_V32
from support.serving import finish, load_tiny

import zoo_core
from zoo_qwen3.model import Qwen3Attention
from zoo_runner.engine.warm_up import WarmUp
from zoo_runner.execution.launcher import LaunchLog
from zoo_runner.execution.passes.batch import bucket

slow = pytest.mark.slow


def test_buckets():
    counts = (0, 1, 2, 3, 5, 8, 9, 16, 17, 250)
    assert [*map(bucket, counts)] == [0, 1, 2, 4, 8, 8, 16, 16, 24, 256]


def test_one_record_serves_a_bucket_whatever_its_sequences(tiny, platform):
    engine = load_tiny(tiny, platform)._engine
    engine.executor.pads = True
    engine.reserve(8, 4)
    passes = engine.executor.passes
    for lengths in ([3, 126, 9], [5, 2, 40, 7]):  # one crosses into a new page
        before = passes.replayed
        prompts = [random_ids(length, seed=length) for length in lengths]
        tokens = [request.new_tokens for request in finish(engine, prompts, 6)]
        assert tokens == transformers_greedy(tiny, prompts, 6)
    assert (passes.recorded, passes.replayed - before) == (1, 5)


def test_a_replay_runs_no_python_of_the_model_on_values(tiny, platform, monkeypatch):
    engine, devices, forward = load_tiny(tiny, platform)._engine, [], Qwen3Attention.forward
    engine.reserve(1, 1)
    finish(engine, [[5, 6]], 4)
    monkeypatch.setattr(
        Qwen3Attention,
        "forward",
        lambda *a, **k: devices.append(a[1].device.type) or forward(*a, **k),
    )
    finish(engine, [[5, 7]], 4)
    assert devices[-4:] == [engine.network.platform.device.type, "meta", "meta", "meta"]


def test_enforce_eager_records_nothing(tiny, platform):
    model = zoo_core.load(tiny, None, platform, "float32", enforce_eager=True)
    (completion,) = model.generate([[5, 6]], 5, ignore_eos=True)
    assert [completion.token_ids] == transformers_greedy(tiny, [[5, 6]], 5)
    assert model._engine.executor.passes.recorded == 0


@pytest.mark.parametrize(
    ("habit", "reason"),
    [
        (lambda layer, hidden: layer.step.positions.tolist(), "reads a tensor on the host"),
        (lambda layer, hidden: hidden[[0]], "uploads values without Step.table"),
        (lambda layer, hidden: hidden.sum().item(), "cannot run on shapes alone"),
        (lambda layer, hidden: hidden.is_meta or hidden.tolist(), "reads a tensor on the host"),
        (lambda layer, hidden: hidden.is_meta or layer.step.table([1]), "different work in layers"),
    ],
    ids=[
        "a table read",
        "an upload",
        "a value read",
        "an unrehearsed read",
        "an unrehearsed table",
    ],
)
def test_a_runner_that_cannot_be_recorded_runs_eagerly(tiny, platform, monkeypatch, habit, reason):
    forward = Qwen3Attention.forward
    monkeypatch.setattr(Qwen3Attention, "forward", lambda *a, **k: (habit(*a), forward(*a, **k))[1])
    model = load_tiny(tiny, platform)
    (completion,) = model.generate([[5, 6]], 5, ignore_eos=True)
    assert [completion.token_ids] == transformers_greedy(tiny, [[5, 6]], 5)
    passes = model._engine.executor.passes
    assert passes.recorded == 0
    assert reason in passes.obstacle


FAMILIES = {
    "qwen3.5": (TINY_QWEN3_5, None),
    "v3.2": (TINY_V32 | {"num_hidden_layers": 2, "num_nextn_predict_layers": 1}, "mtp"),
    "v4": (TINY_V4 | {"num_hidden_layers": 3}, "mtp"),
}


@pytest.fixture(scope="module", params=FAMILIES)
def engine(request, tmp_path_factory, platform):
    config, speculative = FAMILIES[request.param]
    folder = tmp_path_factory.mktemp("family")
    save_published(folder, config, speculative=speculative, vocab_size=5)
    engine = zoo_core.load(folder, None, platform, "float32", speculative=speculative)._engine
    engine.executor.pads = True
    engine.reserve(24, 20)
    return engine


@slow
def test_after_the_warm_up_no_request_needs_a_new_variant(engine):
    def variants(work):
        with engine.network.launch.observed_by(log := LaunchLog(fused=None)):
            work()
        return {(call.kernel, call.specialisation) for _, call in log.launches}

    warm = variants(WarmUp(engine.executor, 700, 20).run)
    for lengths in ([1], [690], [*range(2, 20), 300], [33, 70]):
        prompts = [random_ids(length, seed=length, vocabulary=5) for length in lengths]
        needed = variants(lambda: finish(engine, prompts, 3, echo=True, logprobs=0))  # noqa: B023
        assert needed
        assert needed <= warm


@slow
def test_padded_replays_equal_eager_steps(engine):
    prompts = [random_ids(length, seed=length, vocabulary=5) for length in (1, 10, 120)]
    runs = []
    for replay in (False, True):
        engine.executor.replay, before = replay, engine.executor.passes.replayed
        runs.append(finish(engine, prompts, 24, temperature=2, seed=1, logprobs=0))
        assert (engine.executor.passes.replayed > before + 5) == replay
        assert engine.executor.passes.obstacle is None
    for eager, replayed in zip(*runs, strict=True):
        assert (replayed.tokens, replayed.accepted) == (eager.tokens, eager.accepted)
        logprobs = [torch.tensor([e.logprob for e in r.logprobs]) for r in (eager, replayed)]
        torch.testing.assert_close(*logprobs, atol=1e-4, rtol=0)
