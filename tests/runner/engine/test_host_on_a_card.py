"""What the engine asks of a card, counted on the stand-in."""

import json
import os

import psutil
import pytest
import torch
from support.checkpoints import (
    TINY_QWEN3_MOE,
    random_ids,
    save_checkpoint,
    save_published,
    transformers_greedy,
)
from support.deepseek import TINY_V4
from support.serving import finish
from support.stand_in import on_the_stand_in

import zoo_core
from zoo_ascend.npu import stand_in
from zoo_ascend.stand_in import STREAM, launches
from zoo_core import ZooError
from zoo_core.errors import KernelError
from zoo_core.ops.norm import rms_norm
from zoo_runner.engine.sampling import Sampling
from zoo_runner.execution.source import resolve
from zoo_runner.serve.server import Server


@pytest.fixture(autouse=True)
def _no_compiler(monkeypatch):
    """Compiles are still counted. test_npu.py runs them."""
    monkeypatch.setattr(launches, "_compile", lambda *_: None)


def load(folder, **options):
    return zoo_core.load(folder, None, "npu", "float32", **options)


@pytest.mark.parametrize("eager", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_step_has_one_upload_and_one_synchronisation(tiny, eager):
    prompts = [random_ids(length, seed=length) for length in (3, 9, 4)]

    def job():
        engine, costs = load(tiny, enforce_eager=eager)._engine, []
        engine.reserve(4, 4)
        finish(engine, prompts, 2)  # constants go up at their first use
        samplings = [Sampling(max_tokens=6, ignore_eos=True, logprobs=n) for n in (None, 1, 2)]
        requests = [*map(engine.request, prompts, samplings)]
        for request in requests:
            engine.scheduler.add(request)
        while engine.scheduler.busy:
            STREAM.uploads = STREAM.synchronisations = 0
            engine.step()
            costs.append((STREAM.uploads, STREAM.synchronisations))
        return (
            [request.new_tokens for request in requests],
            costs,
            engine.executor.graph_runner.replayed,
        )

    tokens, costs, replayed = on_the_stand_in(job)
    assert tokens == transformers_greedy(tiny, prompts, 6)
    assert (costs, replayed) == ([(1, 1)] * 6, 0 if eager else 4)


@pytest.mark.slow
def test_deepseek_v4_is_captured_too(tmp_path):
    """With MTP, the draft is a second pass, since it needs the token that the host chose."""
    save_published(tmp_path, TINY_V4, speculative="mtp", num_hidden_layers=3, vocab_size=5)
    prompts = [random_ids(length, seed=length, vocabulary=5) for length in (3, 9, 4)]

    def run(platform):
        engine = zoo_core.load(tmp_path, None, platform, "float32", speculative="mtp")._engine
        engine.reserve(4, 4)
        for _ in range(3):  # until every pass has its record
            STREAM.uploads = STREAM.synchronisations = engine.executor.graph_runner.replayed = 0
            requests = finish(engine, prompts, 8, temperature=2, seed=1)
        counts = STREAM.uploads, STREAM.synchronisations, engine.executor.graph_runner.replayed
        return [(request.tokens, request.accepted) for request in requests], counts

    tokens, (uploads, synchronisations, replayed) = on_the_stand_in(lambda: run("npu"))
    assert tokens == run("emu")[0]
    assert uploads == synchronisations == replayed + 2  # the prefill, and its draft


@pytest.mark.slow
def test_no_request_waits_for_a_compile(tiny):
    def job():
        engine = load(tiny)._engine
        limits = {"cache_tokens": 24 * 128, "most_requests": 20}
        Server(engine, ["tiny"], api_key=None, **limits).compile_every_variant()
        before = stand_in().compiles
        for lengths in ([1], [1000], [*range(2, 20), 600], [33, 70], [1, 2], [5] * 7):
            prompts = [random_ids(length, seed=length) for length in lengths]
            assert not any(r.error for r in finish(engine, prompts, 4, echo=True, logprobs=0))
        return before, stand_in().compiles

    before, after = on_the_stand_in(job)
    assert 0 < before == after


@pytest.mark.slow
def test_a_fault_in_a_replay_ends_the_model(tiny):
    def job():
        model = load(tiny)
        engine = model._engine
        model.generate([[5]], 4, ignore_eos=True)
        engine.scheduler.add(request := engine.request([5], Sampling(max_tokens=9)))
        engine.step()
        request.tokens[-1], before = (
            10**6,
            engine.executor.graph_runner.replayed,
        )  # past the embedding
        engine.step()
        assert engine.executor.graph_runner.replayed == before + 1
        assert isinstance(request.error, KernelError)
        with pytest.raises(ZooError, match=r"no more kernels, since .* faulted on device 0"):
            engine.network.check_alive()

    on_the_stand_in(job)


def test_the_caches_keep_their_height_from_call_to_call(tmp_path):
    save_published(tmp_path, TINY_V4, num_hidden_layers=2)

    def job():
        engine, shapes = load(tmp_path)._engine, []
        for needs in ([1], [8] * 100):
            engine.reserve_for(needs)
            shapes.append([t.shape for held in engine.executor.caches for t in held.values()])
        return shapes

    first, second = on_the_stand_in(job)
    assert first == second


def test_what_cannot_fit_the_card_is_refused_with_the_numbers(tmp_path):
    save_checkpoint(tmp_path, tie_word_embeddings=True)
    (large := tmp_path / "large").mkdir()
    (large / "config.json").write_text(json.dumps(dict(resolve("qwen3-32b").config)))

    def job():
        torch.npu.mem_get_info = lambda _: (60 * 10**9, 64 * 10**9)
        with pytest.raises(ZooError, match=r"float32 needs 131\.1 GB .* 60\.0 GB free of 64"):
            load(large)
        engine = load(tmp_path)._engine
        with pytest.raises(ZooError, match=r"cache of 128,000,000 tokens needs 131\.1 GB"):
            engine.reserve(10**6, 1)
        placed = {
            tensor.data_ptr(): tensor.nbytes
            for held in engine.executor._weights.values()
            for tensor in held.values()
        }
        assert sum(placed.values()) == engine.network.model_bytes()  # a tied head goes up once

    on_the_stand_in(job)


@pytest.mark.slow
def test_after_a_rank_dies_in_a_collective_another_model_can_load(tmp_path, monkeypatch):
    folder = save_checkpoint(tmp_path / "model", TINY_QWEN3_MOE, num_hidden_layers=1)
    prompts = [random_ids(5), [7]]
    (tmp_path / "sitecustomize.py").write_text(
        "from zoo_ascend.stand_in import launches\nlaunches._compile = lambda *_: None\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)

    def job():
        model = load(folder, data_parallel_size=2, tensor_parallel_size=2)
        generated = [c.token_ids for c in model.generate(prompts, 5, ignore_eos=True)]
        assert model._engine.executor.graph_runner.replayed > 0
        with pytest.raises(ZooError, match="close any other such model"):
            load(folder, tensor_parallel_size=2)
        rank = min(psutil.Process().children(), key=lambda process: process.cmdline()[-1])
        with monkeypatch.context() as patch:  # as with HCCL, the card's work then never ends
            patch.setattr(torch.npu.Event, "query", lambda _: rank.kill())
            with pytest.raises(ZooError, match="rank 1 of 4 died"):
                model.generate(prompts)
        load(folder, tensor_parallel_size=2).close()
        return generated

    assert on_the_stand_in(job) == transformers_greedy(folder, prompts, 5)


def test_a_second_card_in_one_process_is_refused(tiny):
    def job():
        unused, model = load(tiny, device=0), load(tiny, device=1)
        first = model.generate([[5]], 1)
        refusal = "launched kernels on device 1.* use device 0 from another process"
        with pytest.raises(ZooError, match=refusal):
            load(tiny, device=0)
        with pytest.raises(ZooError, match=refusal):
            unused.generate([[5]], 1)
        norm = zoo_core.torch_op(rms_norm(64, 1e-6, torch.float32))
        with pytest.raises(ZooError, match=refusal):
            norm(*(torch.ones(1, 64, device="npu:0") for _ in range(3)))
        return model.generate([[5]], 1) == first

    assert on_the_stand_in(job)


def test_prefill_and_mixed_steps_are_padded_to_a_few_row_counts(tiny):
    prompts = [random_ids(length, seed=length) for length in (1, 7, 15, 16, 17, 70, 129)]

    def job():
        engine, rows, requests = load(tiny)._engine, [], []
        engine.reserve(16, 8)
        run = engine.executor.run
        engine.executor.run = lambda batch: rows.append(len((ran := run(batch)).hidden)) or ran
        for prompt in prompts:  # each joins the one before it, which is decoding
            requests.append(engine.request(prompt, Sampling(max_tokens=2, ignore_eos=True)))
            engine.scheduler.add(requests[-1])
            engine.step()
        engine.step()
        return rows, [request.new_tokens for request in requests]

    rows, tokens = on_the_stand_in(job)
    assert rows == [16, 16, 16, 32, 32, 128, 256, 1]
    assert tokens == transformers_greedy(tiny, prompts, 2)
