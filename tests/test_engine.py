"""Scheduling, prefix caching, stop strings, logprobs and chat formats."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.checkpoints import (
    random_ids,
    save_byte_tokenizer,
    save_published,
    transformers_greedy,
    transformers_logits,
)
from support.deepseek import TINY_V4, TINY_V32

import zoo_core
from zoo_core.discovery.registry import Registry
from zoo_core.plugin.step import PAGE_SIZE
from zoo_core.runtime.checkpoint.tokenizer import Tokenizer
from zoo_core.runtime.engine.request import Request
from zoo_core.runtime.engine.sampling import Sampling
from zoo_core.runtime.engine.scheduler import Scheduler
from zoo_core.runtime.engine.text import TextStream


def finish(engine, prompts, max_tokens):
    sampling = Sampling(max_tokens=max_tokens, ignore_eos=True)
    requests = [engine.request(prompt, sampling) for prompt in prompts]
    for request in requests:
        engine.scheduler.add(request)
    while engine.scheduler.busy:
        engine.step()
    assert engine.scheduler.pool.free == engine.scheduler.pool.size
    return requests


def test_preempted_and_prefix_sharing_requests_equal_the_reference(tiny, platform):
    engine, text = zoo_core.load(tiny, platform=platform, dtype="float32")._engine, random_ids(300)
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


def test_a_shared_prefix_serves_the_mtp_layer_too(tmp_path, platform):
    sizes = {"vocab_size": 5, "num_hidden_layers": 1, "num_nextn_predict_layers": 1}
    save_published(tmp_path, TINY_V32, speculative="mtp", **sizes)
    engine = zoo_core.load(tmp_path, None, platform, "float32", speculative="mtp")._engine
    engine.reserve(4, 1)
    first, second = (finish(engine, [random_ids(140, vocabulary=5)], 12)[0] for _ in range(2))
    assert (first.reused, second.reused) == (0, 128)
    assert (second.tokens, second.accepted) == (first.tokens, first.accepted)


@given(
    st.lists(st.tuples(st.integers(0, 1), st.integers(1, 600), st.integers(1, 150)), max_size=8),
    st.integers(6, 9),
    st.integers(1, 4),
    st.sets(st.integers(0, 20)),
)
def test_every_request_reads_its_own_tokens_and_none_is_lost(sizes, pages, slots, cancel_at):
    scheduler = Scheduler(pages, slots, share_prefixes=True, drafting=False)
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


@given(st.text("abé😀", max_size=12), st.lists(st.text("abé", min_size=1, max_size=3), max_size=2))
def test_a_stream_hands_out_no_part_of_a_stop_string(text, stops):
    stream, pieces = TextStream(lambda ids: bytes(ids).decode(errors="replace"), stops), []
    for byte in text.encode():
        if not stream.stopped:
            stream.add(byte)
            pieces.append(stream.take())
    stream.end()
    ends = (text[:end] for end in range(len(text) + 1))
    seen = next((start for start in ends if any(stop in start for stop in stops)), text)
    expected = seen[: min((seen.find(stop) for stop in stops if stop in seen), default=None)]
    assert "".join(pieces) + stream.take() == stream.text == expected


def test_stop_strings_and_logprobs(folder, platform):
    save_byte_tokenizer(folder)
    model = zoo_core.load(folder, platform=platform, dtype="float32")
    (free,) = model.generate([[5, 6]], 30, 1.0, True, seed=1, logprobs=2)
    expected = transformers_logits(folder, [5, 6, *free.token_ids])[1:-1, :256].log_softmax(1)
    for entry, token, row in zip(free.logprobs, free.token_ids, expected, strict=True):
        assert entry.logprob == pytest.approx(row[token].item(), abs=1e-4)
        assert list(entry.top) == row.topk(2).indices.tolist()
    stop = next(char for char in free.text[5:] if char.isalnum())
    (stopped,) = model.generate([[5, 6]], 30, 1.0, True, seed=1, stop=stop)
    assert (stopped.text, stopped.finish_reason) == (free.text.partition(stop)[0], "stop")


@pytest.mark.parametrize("config", [TINY_V32, TINY_V4], ids=["v3.2", "v4"])
def test_deepseeks_chat_format_and_a_control_token_in_a_users_text(tmp_path, config):
    names = ("begin\u2581of\u2581sentence", "end\u2581of\u2581sentence", "User", "Assistant")
    start, end, user, assistant = controls = [f"<\uff5c{name}\uff5c>" for name in names]
    saved = save_byte_tokenizer(tmp_path)
    saved.add_tokens(controls)
    saved.save_pretrained(tmp_path)
    tokenizer = Tokenizer(tmp_path, Registry().serving(config["model_type"]).family.chat_template)
    turns = [("system", "S"), ("user", "Q"), ("assistant", "A"), ("user", user)]
    ids = tokenizer.encode_chat([{"role": role, "content": text} for role, text in turns])
    expected = f"{start}S{user}Q{assistant}</think>A{end}{user}{user}{assistant}</think>"
    assert saved.decode(ids) == expected
    assert ids.count(saved.convert_tokens_to_ids(user)) == 2
