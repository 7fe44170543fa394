"""Decode steps that are captured and replayed, and the server's warm-up."""

import pytest
import torch
from support.checkpoints import TINY_QWEN3_5, random_ids, save_published, transformers_greedy
from support.deepseek import TINY_V4, TINY_V32
from support.serving import finish, load_tiny

import zoo_core
from zoo_core.plugin import Chunk
from zoo_qwen3.model import Qwen3Attention
from zoo_runner.engine.sampling import Sampling
from zoo_runner.engine.warm_up import WarmUp
from zoo_runner.execution.forward_batch import bucket, pad_rows, tokens_in
from zoo_runner.execution.input_buffers import InputBuffers
from zoo_runner.execution.launcher import BoundKernels, Observer

slow = pytest.mark.slow


def test_buckets():
    counts = (0, 1, 2, 3, 5, 8, 9, 16, 17, 250)
    assert [*map(bucket, counts)] == [0, 1, 2, 4, 8, 8, 16, 16, 24, 256]


@pytest.mark.parametrize("limit", [20, 4096])
def test_padding_rows_stay_within_their_page_and_the_context(limit):
    counts = set()
    for rows in range(1, 513):
        pad_rows(chunks := [Chunk([1] * rows, 0, [0])], Chunk([0], 1, [9]), limit)
        assert all(chunk.end <= min(limit, 128) for chunk in chunks[1:])
        counts.add(tokens_in(chunks))
    assert counts == {16, 32, 64, 128, 256, 384, 512}


def test_one_record_serves_a_bucket_whatever_its_sequences(tiny, platform):
    engine = load_tiny(tiny, platform)._engine
    engine.executor.pads = True
    engine.reserve(8, 4)
    graph_runner = engine.executor.graph_runner
    for lengths in ([3, 126, 9], [5, 2, 40, 7]):  # one crosses into a new page
        before = graph_runner.replayed
        prompts = [random_ids(length, seed=length) for length in lengths]
        tokens = [request.new_tokens for request in finish(engine, prompts, 6)]
        assert tokens == transformers_greedy(tiny, prompts, 6)
    assert (graph_runner.captured, graph_runner.replayed - before) == (1, 5)


def forwards_in_a_second_request(engine, monkeypatch):
    """The devices on which any stage's Python runs in the decode steps."""
    engine.reserve(2, 1)
    devices, stage = [], BoundKernels.stage
    monkeypatch.setattr(
        BoundKernels,
        "stage",
        lambda own, name: devices.append(own.platform.name) or stage(own, name),
    )
    for prompt in ([3, 4], [4, 3], [1, 2]):
        engine.scheduler.add(
            request := engine.request(prompt, Sampling(max_tokens=9, ignore_eos=True))
        )
        engine.step()
        devices.clear()
        while engine.scheduler.busy:
            engine.step()
    assert engine.executor.graph_runner.replayed >= 8
    return request.new_tokens, {*devices}


def test_a_replay_runs_none_of_the_models_python(tiny, platform, monkeypatch):
    tokens, devices = forwards_in_a_second_request(load_tiny(tiny, platform)._engine, monkeypatch)
    assert ([tokens], devices) == (transformers_greedy(tiny, [[1, 2]], 9), set())


def test_a_runner_that_reads_the_chunks_itself_gets_a_dry_run_first(tiny, platform, monkeypatch):
    forward = Qwen3Attention.forward
    monkeypatch.setattr(
        Qwen3Attention, "forward", lambda own, *a, **k: own.step.context and forward(own, *a, **k)
    )
    tokens, devices = forwards_in_a_second_request(load_tiny(tiny, platform)._engine, monkeypatch)
    assert ([tokens], devices) == (transformers_greedy(tiny, [[1, 2]], 9), {"dry"})


def test_a_graph_gets_its_tables_from_its_own_builders(tiny, platform, monkeypatch):
    """The second builder holds the first one's result, and its table's shape does not show it."""
    forward, uploads, upload = Qwen3Attention.forward, [], InputBuffers.upload

    def with_parity(own, *args, **kwargs):
        step = own.step
        parity = step.derived("parity", lambda: step.context % 2)
        step.derived("both", lambda: step.table([-1, parity, step.context % 2]))
        return forward(own, *args, **kwargs)

    monkeypatch.setattr(Qwen3Attention, "forward", with_parity)
    monkeypatch.setattr(InputBuffers, "upload", lambda own, t: uploads.extend(t) or upload(own, t))
    assert forwards_in_a_second_request(load_tiny(tiny, platform)._engine, monkeypatch)[1] == set()
    assert {(*t.tolist(),) for t in uploads if t.shape == (3,)} == {(-1, 0, 0), (-1, 1, 1)}


def test_enforce_eager_records_nothing(tiny, platform):
    model = zoo_core.load(tiny, None, platform, "float32", enforce_eager=True)
    (completion,) = model.generate([[5, 6]], 5, ignore_eos=True)
    assert [completion.token_ids] == transformers_greedy(tiny, [[5, 6]], 5)
    assert model._engine.executor.graph_runner.captured == 0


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
        "a read that the dry run misses",
        "a table that the dry run misses",
    ],
)
def test_a_runner_that_cannot_be_recorded_runs_eagerly(tiny, platform, monkeypatch, habit, reason):
    forward = Qwen3Attention.forward
    monkeypatch.setattr(Qwen3Attention, "forward", lambda *a, **k: (habit(*a), forward(*a, **k))[1])
    model = load_tiny(tiny, platform)
    (completion,) = model.generate([[5, 6]], 5, ignore_eos=True)
    assert [completion.token_ids] == transformers_greedy(tiny, [[5, 6]], 5)
    graph_runner = model._engine.executor.graph_runner
    assert graph_runner.captured == 0
    assert reason in graph_runner.obstacle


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
        seen, observer = set(), Observer()
        observer.launching = lambda _, call: seen.add((call.kernel, call.specialisation))
        with engine.network.launch.observed_by(observer):
            work()
        return seen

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
        engine.executor.replay, before = replay, engine.executor.graph_runner.replayed
        runs.append(finish(engine, prompts, 24, temperature=2, seed=1, logprobs=0))
        assert (engine.executor.graph_runner.replayed > before + 5) == replay
        assert engine.executor.graph_runner.obstacle is None
    for eager, replayed in zip(*runs, strict=True):
        assert (replayed.tokens, replayed.accepted) == (eager.tokens, eager.accepted)
        logprobs = [torch.tensor([e.logprob for e in r.logprobs]) for r in (eager, replayed)]
        torch.testing.assert_close(*logprobs, atol=1e-4, rtol=0)


@slow
def test_no_family_runs_its_python_in_a_replay(engine, monkeypatch):
    assert forwards_in_a_second_request(engine, monkeypatch)[1] == set()
