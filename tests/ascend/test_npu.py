"""The real `Npu` class on the stand-in card. PyPTO compiles in the process, as on a card."""

import json
import os
import re

import pytest
import torch
from support.bugs import plant
from support.checkpoints import random_ids, transformers_greedy
from support.serving import in_a_thread
from support.stand_in import on_the_stand_in, zoo_exec

import zoo_core
from zoo_ascend.graph.adapter.process import SINCE_0_2_1
from zoo_ascend.graph.call import Call
from zoo_ascend.npu import stand_in
from zoo_ascend.platforms import select_platform
from zoo_ascend.stand_in import STREAM
from zoo_core import ZooError
from zoo_core.errors import KernelError
from zoo_core.host.cache import cache_dir
from zoo_core.ops.vocabulary import embedding

# isort: split
import pypto

F32 = pypto.DT_FP32
TABLE = torch.arange(256.0).view(8, 32)


def lookup(card, *ids):
    tensors = torch.tensor(ids, dtype=torch.int32), TABLE, torch.zeros(len(ids), 32)
    return Call.bind(embedding(8, 32, torch.float32), *map(card.place, tensors))


def zoo_on_npu(*arguments):
    status, out, err = zoo_exec("-m", "zoo_core", *arguments, "--platform", "npu")
    assert "No card was used" in err
    return status, out, err


def test_a_launch_compiles_once_never_waits_and_leaves_no_file(tmp_path, monkeypatch):
    """A profile then forks a process in which PyPTO has compiled."""

    def job():
        card = select_platform("npu")
        first, second = lookup(card, 3, 1), lookup(card, 7)
        card.run(first)
        card.run(second)
        assert (stand_in().compiles, STREAM.synchronisations) == (1, 0)
        assert torch.equal(first.tensors[-1].cpu(), TABLE[[3, 1]])
        assert STREAM.synchronisations == 1
        assert list(cache.glob("scratch/*/*/kernel_aicpu"))
        with pytest.raises(ZooError, match=r"table of kernel embedding .*is on cpu.* on npu:0"):
            card.run(Call.bind(first.kernel, first.tensors[0], TABLE, first.tensors[2]))
        assert card.microseconds(first) is None
        return card.name, zoo_core.profile(first.kernel, *first.tensors).estimate_cycles > 0

    cache = tmp_path / "it's a $cache"
    cache.mkdir()
    (cache / "headers").symlink_to(cache_dir("headers"))
    monkeypatch.setenv("ZOO_CACHE_DIR", str(cache))
    monkeypatch.setenv("ZOO_PYPTO_TIMEOUT", "120")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert on_the_stand_in(job) == ("npu-stand-in", True)
    assert os.listdir() == [cache.name]
    assert os.listdir(cache / "scratch") == []


@pytest.mark.parametrize("checks", [True, False])
def test_a_fault_shows_when_the_host_waits_and_ends_all_launches(checks):
    def job():
        card = select_platform("npu")
        outside, fine = lookup(card, 8), lookup(card, 0)
        if not checks:
            card.run(outside)
        with pytest.raises(KernelError) as fault:
            card.run(outside, checks) if checks else card.synchronize()
        with pytest.raises(ZooError, match=r"no more kernels, since .* faulted"):
            select_platform("npu").run(fine)
        return str(fault.value)

    who = r"kernel embedding \(.*vocabulary.py:\d+\)" if checks else "a kernel"
    assert re.match(f"{who} faulted on device 0 of npu-stand-in", on_the_stand_in(job))


@pytest.mark.skipif(SINCE_0_2_1, reason="it lays this kernel out so that it fits")
def test_a_failed_compile_gives_its_reason_and_ends_all_launches():
    @pypto.frontend.jit()
    def huge(x: pypto.Tensor([56, 512], F32), out: pypto.Tensor([56, 512], F32)):
        pypto.set_vec_tile_shapes(56, 512)
        out[:] = x - pypto.amax(x, -1, True)

    def job():
        card = select_platform("npu")
        with pytest.raises(ZooError, match=r"(?s)could not compile kernel huge.*196608"):
            card.launch(
                huge, card.blank([56, 512], TABLE.dtype), card.empty([56, 512], TABLE.dtype)
            )
        with pytest.raises(ZooError, match="no more kernels, since PyPTO could not compile"):
            card.run(lookup(card, 0))
        return card.failure

    assert "could not compile kernel huge" in on_the_stand_in(job)


def test_auto_never_takes_the_stand_in_for_a_card(monkeypatch):
    monkeypatch.setenv("ASCEND_HOME_PATH", "cann")
    assert on_the_stand_in(lambda: select_platform("auto").name) == "emu"


@pytest.mark.slow
def test_a_validation_passes_and_claims_no_card(tiny):
    status, out, err = zoo_on_npu("run", tiny, "--validate", "--layers=1", "--json")
    report = json.loads(out)
    assert (status, report["verdict"], report["platform"]) == (0, "pass", "npu-stand-in")
    assert re.search(r"compiles [1-9]\d*, uploads [1-9]\d*, host synchronisations [1-9]", err)


@pytest.mark.slow
def test_a_fault_in_a_validation_names_its_layer_and_stage(tiny, tmp_path, monkeypatch):
    right = "pypto.view(slots, [1, count], [0, first]), stored"
    wrong = "pypto.view(slots, [1, count], [0, first]) + 100000, stored"
    plant(monkeypatch, tmp_path, "zoo_core.ops.kv_cache:write_rows", right, wrong)
    status, out, _ = zoo_on_npu("run", tiny, "--validate", "--only=1:attention", "--json")
    report = json.loads(out)
    failure = report["first_failure"]
    assert (status, failure["layer"], failure["stage"]) == (1, 1, "attention")
    assert "faulted on device 0 of npu-stand-in" in failure["detail"]
    assert report["replay"].startswith("zoo exec -m zoo_core run ")


@pytest.mark.slow
def test_a_profile_reports_no_measured_time(tiny):
    status, out, err = zoo_on_npu("profile", tiny, "--batch=2", "--context=64", "--kernel=mlp")
    assert status == 0, err
    assert "compiles 1," in err
    assert re.findall(r"(?i)(?:not )?measured", out) == ["Not measured"]


@pytest.mark.slow
def test_generation_and_then_serving(tiny):
    prompts = [random_ids(20), [5]]

    def job():
        model = zoo_core.load(tiny, None, "npu", "float32")
        generated = [c.token_ids for c in model.generate(prompts, 4, ignore_eos=True)]
        with in_a_thread(model._engine, most_requests=2) as client:
            body = {"prompt": prompts[0], "max_tokens": 4, "temperature": 0, "ignore_eos": True}
            reply = client.http.post("/v1/completions", json=body)
        return model.platform, generated, reply.json()["choices"][0]["token_ids"]

    expected = transformers_greedy(tiny, prompts, 4)
    assert on_the_stand_in(job) == ("npu-stand-in", expected, expected[0])


@pytest.mark.slow
def test_two_ranks_share_their_sums_over_hccl(tiny):
    prompts = [random_ids(5)]

    def job():
        model = zoo_core.load(tiny, None, "npu", "float32", tensor_parallel_size=2)
        generated = [c.token_ids for c in model.generate(prompts, 3, ignore_eos=True)]
        model.close()
        return generated

    assert on_the_stand_in(job) == transformers_greedy(tiny, prompts, 3)
