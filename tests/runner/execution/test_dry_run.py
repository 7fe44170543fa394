"""The dry run makes the launches and collectives of a real step, with no values."""

import pytest
from support.checkpoints import TINY_QWEN3_MOE, random_ids, save_published
from support.deepseek import TINY_V32
from support.serving import load_tiny

import zoo_core
from zoo_core.plugin import Chunk
from zoo_qwen3 import model as qwen3
from zoo_runner.execution.build import Build
from zoo_runner.execution.dry_run import DryPlatform, DryRun, dry_network
from zoo_runner.execution.recorder import Collective, launches_in
from zoo_runner.execution.source import resolve

# A decode, a whole prompt, and a prompt's second chunk.
MIXED = [Chunk([3], 9, [0], 0), Chunk(random_ids(19), 0, [1], 1), Chunk([1, 2, 3], 127, [2, 3], 2)]


def described(launches):
    return [(name, call.kernel, [t.shape for t in call.tensors]) for name, call in launches]


def test_a_mixed_step_has_the_fused_launches_of_the_real_one(tiny):
    executor = load_tiny(tiny, "emu")._engine.executor
    executor.allocate(4, 3)
    network, events = executor.network, []
    with network.launch.fused_stages(True), network.launch.recorder.recording(events.append):
        executor.forward(MIXED)
    # The real caches have one more page, for padding.
    chunks = [Chunk([3], 9, [4], 0), *MIXED[1:]]
    dry = DryRun(network.on(DryPlatform()), chunks, fused=True)
    assert [name for name, _ in dry.layer(0)] == ["attention+mlp"]
    expected = [*dry.embedding, *dry.layer(0), *dry.layer(1)]
    assert described(launches_in(events)) == described(expected)


def test_experts_are_routed_across_data_parallel_groups(tmp_path):
    save_published(tmp_path, TINY_QWEN3_MOE)
    build = Build(tensor_parallel_size=2, data_parallel_size=2)
    network = dry_network(resolve(tmp_path), build, routed=True)
    dry, row = DryRun(network, MIXED), 4 * network.config.hidden_size
    assert dry.take_collectives() == [Collective("sum", 2 * 23 * row, 4)]
    calls = {call.signature.name: call for _, call in dry.layer(network.layers[-1])}
    attention, *all_to_alls, experts = dry.take_collectives()
    assert attention == experts == Collective("sum", 23 * row, 2)
    assert {(one.op, one.ranks, one.stride) for one in all_to_alls} == {("all-to-all", 2, 2)}
    counts, x, *_, outputs = (one.bytes for one in all_to_alls)
    assert (counts, outputs) == (4, 2 * x)
    assert 0 < outputs < 23 * row  # only some tokens have an expert on the other group's rank
    assert any(not t.is_meta and t.any() for t in calls["dispatch"].tensors)


def test_a_drafting_step_launches_every_kernel(tmp_path):
    config = TINY_V32 | {"num_hidden_layers": 2, "num_nextn_predict_layers": 1}
    save_published(tmp_path, config, speculative="mtp")
    network = dry_network(resolve(tmp_path), Build(speculative="mtp"))
    assert {name for name, _ in DryRun(network, MIXED).launches(3)} == {*network.launch.kernels}


@pytest.mark.parametrize("use", ["load", "validate"])
def test_a_model_is_built_once_for_each_spec(tiny, monkeypatch, use):
    specs, decoder = [], qwen3.decoder
    monkeypatch.setattr(qwen3, "decoder", lambda spec: specs.append(spec) or decoder(spec))
    if use == "load":
        load_tiny(tiny, "emu").generate([[5]], 4)
        assert len(specs) == 1
    else:
        zoo_core.validate(tiny, only="0:mlp", batch=1, prompt_len=3, decode_steps=0)
        assert 0 < len(specs) == len({*map(id, specs)})
