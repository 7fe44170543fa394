"""Scheduling, prefix caching, stop strings and log-probabilities."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.checkpoints import (
    TINY_QWEN3_5,
    random_ids,
    save_byte_tokenizer,
    save_published,
    transformers_greedy,
    transformers_logits,
)
from support.deepseek import TINY_V4, TINY_V32
from support.serving import finish, load_tiny

import zoo_core
from zoo_core.plugin.step import PAGE_SIZE
from zoo_runner.engine.request import Request
from zoo_runner.engine.sampling import Sampling
from zoo_runner.engine.scheduler import Scheduler
from zoo_runner.engine.snapshots import Snapshots


def test_preempted_and_prefix_sharing_requests_equal_the_reference(tiny, platform):
    engine, text = load_tiny(tiny, platform)._engine, random_ids(300)
    engine.reserve(3, 3)
    prompts = [random_ids(126, seed=seed) for seed in (1, 2, 3)]
    assert [r.new_tokens for r in finish(engine, prompts, 5)] == transformers_greedy(
        tiny, prompts, 5
    )
    assert engine.scheduler.preemptions > 0
    prompts = [text, text, text[:256], [*text[:200], 9, *text[201:]], [9, *text[1:]]]
    requests = [finish(engine, [prompt], 3)[0] for prompt in prompts]
    assert [request.reused for request in requests] == [0, 256, 128, 128, 0]
    assert [request.new_tokens for request in requests] == transformers_greedy(tiny, prompts, 3)


def test_a_prompts_logprobs_come_a_few_rows_at_a_time_whatever_is_cached(
    tiny, platform, monkeypatch
):
    engine, text = load_tiny(tiny, platform)._engine, random_ids(600)
    engine.reserve(6, 2)
    finish(engine, [text], 1)
    logits, rows = engine.executor.logits, []
    monkeypatch.setattr(engine.executor, "logits", lambda x: rows.append(len(x)) or logits(x))
    _, scored = finish(engine, [text[200:327], text], 3, echo=True, logprobs=1)
    assert engine.scheduler.preemptions > 0
    assert max(rows) == 128
    expected = transformers_logits(tiny, text)[:-1].log_softmax(1)
    assert [entry.logprob for entry in scored.prompt_logprobs] == pytest.approx(
        expected[range(599), text[1:]].tolist(), abs=1e-4
    )
    assert [[*entry.top] for entry in scored.prompt_logprobs] == expected.argmax(1, True).tolist()


@pytest.mark.slow  # test_ranks.py does the same across ranks
def test_a_shared_prefix_serves_the_mtp_layer_too(tmp_path, platform):
    sizes = {"vocab_size": 5, "num_hidden_layers": 1, "num_nextn_predict_layers": 1}
    save_published(tmp_path, TINY_V32, speculative="mtp", **sizes)
    engine = zoo_core.load(tmp_path, None, platform, "float32", speculative="mtp")._engine
    engine.reserve(4, 1)
    first, second = (finish(engine, [random_ids(140, vocabulary=5)], 12)[0] for _ in range(2))
    assert (first.reused, second.reused) == (0, 128)
    assert (second.tokens, second.accepted) == (first.tokens, first.accepted)


@pytest.mark.parametrize(
    "config",
    [TINY_QWEN3_5, pytest.param(TINY_V4 | {"num_hidden_layers": 3}, marks=pytest.mark.slow)],
    ids=["qwen3.5", "v4"],
)
def test_a_model_with_state_resumes_from_a_snapshot(tmp_path, platform, config):
    save_published(tmp_path, config, quantized=False)
    engine, text = zoo_core.load(tmp_path, None, platform, "float32")._engine, random_ids(270)
    engine.reserve(8, 1)
    # The third parts from the first where there is no snapshot yet, and leaves one for the fourth.
    prompts = [text, [*text[:260], 9], *([*text[:130], *[end] * 130] for end in (8, 9))]
    requests = [finish(engine, [prompt], 2, logprobs=0)[0] for prompt in prompts]
    assert [request.reused for request in requests] == [0, 256, 0, 128]
    for request in requests[1::2]:
        rows = engine.logits(request.tokens)[-3:-1].log_softmax(1)
        assert request.new_tokens == rows.argmax(1).tolist()
        logprobs = [entry.logprob for entry in request.logprobs]
        assert logprobs == pytest.approx(rows.amax(1).tolist(), abs=1e-4)


@given(
    st.lists(st.tuples(st.integers(0, 1), st.integers(1, 600), st.integers(1, 150)), max_size=8),
    st.integers(6, 9),
    st.integers(1, 4),
    st.sets(st.integers(0, 20)),
    st.none() | st.integers(0, 3),
)
def test_every_request_reads_its_own_tokens_and_none_is_lost(sizes, pages, slots, cancel_at, spare):
    """With `spare` slots for snapshots, the model's state is the list of the tokens that it saw."""
    state, snapshots = {}, None
    if spare is not None:
        spares = range(slots, slots + spare)
        snapshots = Snapshots(spares, lambda source, target: state.update({target: state[source]}))
    scheduler = Scheduler(pages, slots, drafting=False, snapshots=snapshots)
    requests = [
        Request([kind] * length, Sampling(max_tokens=new), length + new, (), None)
        for kind, length, new in sizes
    ]
    cache, cancelled = torch.full((pages, PAGE_SIZE), -1), set()
    for request in requests:
        scheduler.add(request)
    for step in range(5000):
        chunks = scheduler.plan()
        assert len({chunk.slot for chunk in chunks.values()}) == len(chunks)
        for request, chunk in chunks.items():
            for position, token in enumerate(chunk.token_ids, chunk.start):
                cache[chunk.pages[position // PAGE_SIZE], position % PAGE_SIZE] = token
            assert cache[chunk.pages].flatten()[: chunk.end].tolist() == request.tokens[: chunk.end]
            if snapshots:
                state[chunk.slot] = [*(state[chunk.slot] if chunk.start else ()), *chunk.token_ids]
                assert state[chunk.slot] == request.tokens[: chunk.end]
            request.cached = chunk.end
            if chunk.end == request.length:
                request.append(2 + requests.index(request))
        scheduler.settle(chunks)
        if step in cancel_at and scheduler.running:
            cancelled.add(scheduler.running[0])
            scheduler.remove(scheduler.running[0])
        if not scheduler.busy:
            break
    assert all(r.length == r.length_limit for r in requests if r not in cancelled)
    assert scheduler.pool.free == pages


def test_stop_strings_and_logprobs(folder, platform):
    save_byte_tokenizer(folder)
    model = load_tiny(folder, platform)
    (free,) = model.generate([[5, 6]], 30, 1.0, True, seed=1, logprobs=2)
    expected = transformers_logits(folder, [5, 6, *free.token_ids])[1:-1, :256].log_softmax(1)
    for entry, token, row in zip(free.logprobs, free.token_ids, expected, strict=True):
        assert entry.logprob == pytest.approx(row[token].item(), abs=1e-4)
        assert list(entry.top) == row.topk(2).indices.tolist()
    stop = next(char for char in free.text[5:] if char.isalnum())
    (stopped,) = model.generate([[5, 6]], 30, 1.0, True, seed=1, stop=stop)
    assert (stopped.text, stopped.finish_reason) == (free.text.partition(stop)[0], "stop")
