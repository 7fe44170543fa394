import pytest
import torch
from support.checkpoints import (
    edit_json,
    edit_tensors,
    random_ids,
    save_byte_tokenizer,
    transformers_greedy,
    transformers_logits,
)
from support.serving import load_tiny

from zoo_core import ZooError
from zoo_core.plugin.step import PAGE_SIZE, Chunk


@pytest.fixture(scope="module")
def model(tiny, platform):
    return load_tiny(tiny, platform)


def tokens(completions):
    return [completion.token_ids for completion in completions]


@pytest.mark.parametrize("batch", [1, 15, 17])
def test_each_row_equals_its_solo_run_amid_nan(tiny, platform, batch):
    model = load_tiny(tiny, platform)
    prompts = [random_ids(2 + 7 * n, seed=n) for n in range(batch)]
    executor = model._engine.executor
    solo = [model.logits(prompt)[-1] for prompt in prompts]
    executor.allocate(2 * batch + 1, 1)
    pools = [cache[:-PAGE_SIZE] for layer in executor.caches for cache in layer.values()]
    assert all(pool.isnan().all() for pool in pools)  # the last page is the fillers'
    pages = [[2 * n + 2, 2 * n + 1] for n in range(batch)]
    executor.forward([Chunk(p[:-1], 0, own) for p, own in zip(prompts, pages, strict=True)])
    last = [Chunk(p[-1:], len(p) - 1, own) for p, own in zip(prompts, pages, strict=True)]
    together = executor.logits(executor.forward(last)).cpu()
    torch.testing.assert_close(together, torch.stack(solo), atol=1e-4, rtol=0)


def test_cached_decode_equals_the_uncached_reference_across_page_edges(tiny, model):
    prompts = [random_ids(length, seed=length) for length in (1, 127, 128, 129, 257, 600)]
    completions = model.generate(prompts, max_tokens=4, ignore_eos=True)
    assert tokens(completions) == transformers_greedy(tiny, prompts, 4)
    assert {(c.finish_reason, c.text) for c in completions} == {("length", None)}


def test_prompts_take_turns_when_pages_are_short(tiny, platform, model, monkeypatch):
    prompts = [random_ids(length, seed=length) for length in (130, 4, 200, 9)]
    expected = tokens(model.generate(prompts, max_tokens=3))
    monkeypatch.setattr("zoo_runner.engine.memory._HOST_BYTES", 1)
    small = load_tiny(tiny, platform)
    assert tokens(small.generate(prompts, max_tokens=3)) == expected
    assert small._engine.scheduler.pool.size == 2


def test_a_prompt_gives_identical_logits_every_time(model):
    prompt = random_ids(140)
    runs = [model.logits(prompt) for _ in range(3)]
    model.generate([random_ids(300, seed=1)], max_tokens=2)
    assert all(torch.equal(run, model.logits(prompt)) for run in runs)


def test_the_last_token_moves_no_earlier_logit(tiny, model):
    prompt = random_ids(131)
    for logits in (model.logits, lambda ids: transformers_logits(tiny, ids)):
        first, second = logits([*prompt, 5]), logits([*prompt, 6])
        assert torch.equal(first[:-1], second[:-1])
        assert not torch.equal(first[-1], second[-1])


def test_the_context_limit(model):
    completions = model.generate([random_ids(1021), random_ids(1024)], 16, ignore_eos=True)
    assert [(len(c.token_ids), c.finish_reason) for c in completions] == [
        (3, "length"),
        (0, "length"),
    ]
    with pytest.raises(ZooError, match="1025 tokens, past the model's context limit of 1024"):
        model.generate([random_ids(1025)])


def test_every_configs_end_token_stops_generation(folder, platform, model):
    prompts = [random_ids(9, seed=seed) for seed in range(3)]
    free = tokens(model.generate(prompts, max_tokens=6, ignore_eos=True))
    ends = [run[2] for run in free]
    edit_json(folder / "config.json", eos_token_id=ends[0])
    edit_json(folder / "generation_config.json", eos_token_id=ends[1:])
    stopping = load_tiny(folder, platform)
    for run, completion in zip(free, stopping.generate(prompts, max_tokens=6), strict=True):
        end = next(index for index, token in enumerate(run) if token in ends)
        assert (completion.token_ids, completion.finish_reason) == (run[: end + 1], "stop")
    assert tokens(stopping.generate(prompts, max_tokens=6, ignore_eos=True)) == free


@pytest.mark.parametrize("temperature", [0.0, 5.0])
def test_no_id_beyond_the_tokenizer_is_chosen(folder, platform, temperature):
    def make_real_logits_negative(tensors):
        tensors["model.embed_tokens.weight"][:, 0] = 1000
        tensors["model.norm.weight"][0] = 1
        tensors["lm_head.weight"][:256, 0] = -1
        tensors["lm_head.weight"][256:] = 0

    edit_tensors(folder, make_real_logits_negative)
    save_byte_tokenizer(folder)
    model = load_tiny(folder, platform)
    logits = model.logits([5, 6])
    assert logits[:, :256].max() < 0
    assert logits.argmax(1).min() >= 256
    (completion,) = model.generate(["hi"], 20, temperature, ignore_eos=True, seed=0)
    assert max(completion.token_ids) < 256


def test_a_seed_repeats_whatever_runs_beside_it(model):
    def sample(prompts, seed):
        return tokens(model.generate(prompts, 8, 1.0, True, top_k=50, top_p=0.9, seed=seed))

    assert sample([[3, 4]], seed=1)[0] == sample([[9] * 20, [3, 4]], seed=1)[1]
    assert sample([[3, 4]], seed=1) != sample([[3, 4]], seed=2)


def test_a_callback_may_ask_for_logits_but_not_generate(folder, platform):
    save_byte_tokenizer(folder)
    model, other = load_tiny(folder, platform), random_ids(140)
    expected, seen = model.generate(["hello"], 4), []
    watched = model.generate(["hello"], 4, on_text=lambda *_: seen.append(model.logits(other)))
    assert watched == expected
    assert torch.equal(seen[0], model.logits(other))
    with pytest.raises(ZooError, match="from its own on_text"):
        model.generate(["hello"], 4, on_text=lambda *_: model.generate(["a"]))
    assert model.generate(["hello"], 4) == expected


def test_chat_template_and_streaming(folder, platform):
    tokenizer = save_byte_tokenizer(folder, "<{{ messages[0].content }}>")
    model, pieces = load_tiny(folder, platform), []
    settings = {"max_tokens": 60, "temperature": 2.0, "seed": 3, "ignore_eos": True}
    (chat,) = model.generate(
        ["é{{x}}"], chat=True, on_text=lambda _, t: pieces.append(t), **settings
    )
    assert [chat] == model.generate([tokenizer.encode("<é{{x}}>")], **settings)
    assert any(127 < ord(char) != 0xFFFD for char in chat.text)
    assert len(pieces) > 1
    assert "".join(pieces) == chat.text


@pytest.mark.parametrize(
    ("prompts", "settings", "message"),
    [
        ([[]], {}, "the prompt is empty"),
        ([[320]], {}, "token id must be from 0 to 319, not 320"),
        ([[-1]], {}, "not -1"),
        ([[1.5]], {}, "whole number"),
        ([1, 2], {}, "expected a list of token ids"),
        (["text"], {}, "no tokenizer.json"),
        ([[1]], {"max_tokens": 0}, "max_tokens must be at least 1"),
        ([[1]], {"temperature": float("nan")}, "temperature"),
        ([[1]], {"top_p": 1.1}, "top_p must be from 0 to 1"),
        ([[1]], {"logit_bias": {320: 1}}, "logit_bias: a token id must be from 0 to 319"),
        ([[1]], {"tool_choice": "required"}, "tool_choice goes with a chat"),
        ([[{"role": "me"}]], {}, "messages.0.role"),
    ],
)
def test_bad_requests(model, prompts, settings, message):
    with pytest.raises(ZooError, match=message):
        model.generate(prompts, **settings)


def test_nan_logits_are_an_error_not_a_token(folder, platform):
    edit_tensors(folder, lambda tensors: tensors["model.norm.weight"].fill_(torch.nan))
    with pytest.raises(ZooError, match="not finite"):
        load_tiny(folder, platform).generate([[1, 2]])
