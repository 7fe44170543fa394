"""What follows from a Module's declarations, and the blocks for models that are not Llama."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support.checkpoints import TINY_QWEN3, random_ids, save_checkpoint, transformers_logits

import zoo_core
from zoo_ascend.platforms import select_platform
from zoo_core import ZooError, layers, ops
from zoo_core.layers import Module, weight
from zoo_core.ops import definition
from zoo_core.plugin import Cache, Chunk, GroupedQueryConfig, Ranks, Spec, Step, matrix, scale
from zoo_runner.execution.build import Build
from zoo_runner.execution.launcher import BoundKernels
from zoo_runner.execution.network import Network
from zoo_runner.execution.source import resolve
from zoo_runner.profiling.compiling import compile_model
from zoo_runner.testing.calls import assert_sound, captured_calls

SPEC = Spec(TINY_QWEN3, torch.float32)
CONFIG = SPEC.parse(GroupedQueryConfig)
SANDWICH = TINY_QWEN3 | {
    "model_type": "gemma2",
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 100,
    "query_pre_attn_scalar": 20,
    "attn_logit_softcapping": 2.0,
    "final_logit_softcapping": 3.0,
    "attention_bias": True,
    "tie_word_embeddings": True,
    "max_position_embeddings": 2048,
}


class Drawn(dict):
    """A checkpoint of random tensors for a layout."""

    streaming = False

    def __init__(self, layout):
        super().__init__({n: s.mean + s.std * torch.randn(s.shape) for n, s in layout.items()})

    def read(self, name, dtype):
        return self[name].to(dtype)


def stage_outputs(decoder, checkpoint, platform, stage="attention"):
    """Each layer's result for one input."""
    launch = BoundKernels(decoder.kernels(), select_platform(platform))
    runner, step = decoder.runner(launch), Step([Chunk([0] * 5, 0, [0])], launch.platform.device)
    hidden = launch.place(torch.randn(5, 96, generator=torch.Generator().manual_seed(0)))
    outputs = []
    for n in range(len(decoder.layers)):
        weights = {name: launch.place(t) for name, t in decoder.weights(checkpoint, n).items()}
        caches = {
            name: launch.blank(c.shape(1, 1), c.dtype) for name, c in runner.caches(n).items()
        }
        outputs.append(runner.stages(n)[stage](hidden, weights, caches, step).cpu())
    return outputs


def todays(*head_norms):
    norm, mlp = layers.RMSNorm(96, 1e-6, SPEC), layers.GatedMLP(96, 160, SPEC)
    sizes = 96, layers.Heads.of(CONFIG), SPEC, CONFIG.rope
    attentions = [layers.Attention(*sizes, norm_eps=1e-6 if on else None) for on in head_norms]
    return layers.Decoder(CONFIG, SPEC, [layers.PreNormLayer(norm, a, mlp) for a in attentions])


def released(*head_norms):
    attentions = [ops.GroupedQueryAttention(CONFIG, SPEC, on) for on in head_norms]
    return ops.Decoder(
        CONFIG, SPEC, [ops.Layer(a, ops.GatedMlp(96, 160, SPEC)) for a in attentions]
    )


@pytest.mark.parametrize("decoder", [todays, released])
def test_layers_that_differ_only_in_a_head_norm_keep_their_own_kernels(decoder, platform):
    checkpoint = Drawn(decoder(True, True).layout())
    mixed, normed, plain = (
        stage_outputs(decoder(*head_norms), checkpoint, platform)
        for head_norms in ((True, False), (True, True), (False, False))
    )
    assert not torch.allclose(normed[0], plain[0])
    assert torch.equal(mixed[0], normed[0])
    assert torch.equal(mixed[1], plain[1])


def test_equal_layers_share_their_kernels_and_kind_and_others_do_not():
    assert todays(True, True, True).kernels() == todays(True).kernels()
    decoder = todays(True, False, True)
    assert decoder.kernels().keys() - todays(True).kernels().keys() == {"qk_rope_2"}
    kinds = map(decoder.runner(None).layer_kind, range(3))
    assert list(kinds) == ["decoder", "decoder 2", "decoder"]


def test_a_kernels_name_does_not_depend_on_when_it_was_made():
    first = todays(True)
    definition._kernel.cache_clear()
    again = replace(first, layers=[*first.layers, *todays(True).layers])
    assert again.layers[0].mlp_norm.kernels() != again.layers[1].mlp_norm.kernels()
    assert again.kernels().keys() == first.kernels().keys()


def test_released_blocks_with_the_same_names_keep_their_own_weights(platform):
    def decoder(first):
        layer = ops.Layer(first, ops.GatedMlp(96, 160, SPEC))
        return ops.Decoder(CONFIG, SPEC, [layer])

    clashing, apart = (decoder(ops.GatedMlp(96, 160, SPEC, name)) for name in ("mlp", "other"))
    checkpoint = Drawn(apart.layout())
    for stage in ("attention", "mlp"):
        ours, expected = (stage_outputs(d, checkpoint, platform, stage) for d in (clashing, apart))
        assert torch.equal(ours[0], expected[0])


class Gain(Module):
    def __init__(self, width):
        self.gain = weight(scale(width))
        self.state = Cache(width, torch.float32)
        self.proj = layers.Linear(width, 8, SPEC, bias=True).stored_as("w")


@dataclass(eq=False)
class Pair(Module):
    left: Module
    right: Module


def test_everything_follows_from_the_attributes():
    pair = Pair(Gain(16), Gain(32).stored_as("second"))
    shapes = {name: stored.shape for name, stored in pair.layout("x").items()}
    assert shapes == {
        "x.left.gain": (16,),
        "x.left.w.weight": (8, 16),
        "x.left.w.bias": (8,),
        "x.second.gain": (32,),
        "x.second.w.weight": (8, 32),
        "x.second.w.bias": (8,),
    }
    assert list(pair.caches()) == ["left.state", "right.state"]
    assert list(pair.kernels()) == ["proj", "proj_2"]
    checkpoint, caches = Drawn(pair.layout("x")), {"left.state": 1, "right.state": 2}
    bound = pair.bind(None, pair.weights(checkpoint, "x"), caches)
    assert torch.equal(bound.right.gain, checkpoint["x.second.gain"][None])
    assert (bound.left.state, bound.right.state) == (1, 2)


def test_slips_are_named():
    with pytest.raises(ZooError, match="tensor gain is declared twice"):
        Pair(Gain(16).stored_as(""), Gain(32).stored_as("")).layout()
    with pytest.raises(ZooError, match="must be an attribute of the module that calls it"):
        Gain(16)(torch.ones(1, 16))
    linear = layers.Linear(16, 16, SPEC)
    bound = linear.bind(None, linear.weights(Drawn({"weight": matrix(16, 16)})), {})
    with pytest.raises(ZooError, match="residual=False was called with a residual"):
        bound(torch.ones(1, 16), torch.ones(1, 16))


def test_a_fused_transposed_projection_is_sharded_by_heads():
    """Four ranks, of which neighbours keep copies of the two key-value heads."""
    rows = torch.arange(8.0 * 2)
    checkpoint = SimpleNamespace(
        read=lambda name, _: rows if name == "bias" else rows.expand(3, -1)
    )
    spec = Spec({}, torch.float32, ranks=Ranks(3, 4))
    qkv = layers.QKVLinear(3, layers.Heads(4, 2, 2), spec, fused=True, bias=True, transposed=True)
    own = qkv.bind(None, qkv.weights(checkpoint), {}).matmul.weight
    assert own.values[:, 0].tolist() == own.bias[0].tolist() == [6, 7, 10, 11, 14, 15]


def test_each_type_of_layer_can_have_its_own_rope():
    by_type = {"full_attention": {"rope_theta": 500.0}, "sliding_attention": {"rope_theta": 7.0}}
    config = Spec({**TINY_QWEN3, "rope_parameters": by_type}, torch.float32).parse(type(CONFIG))
    assert [config.rope_settings(kind).rope_theta for kind in by_type] == [500, 7]
    assert CONFIG.rope_settings("sliding_attention").rope_theta == 1000000
    with pytest.raises(ZooError, match="no entry for chunked_attention"):
        config.rope_settings("chunked_attention")


@pytest.fixture
def sandwich(tmp_path, monkeypatch):
    """A Gemma 2 checkpoint, with support/sandwich.py installed as its plugin."""
    info = tmp_path / "zoo_sandwich-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: zoo-sandwich\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[zoo]\nsandwich = support.sandwich\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv(
        "PYTHONPATH", f"{tmp_path}{os.pathsep}{Path(__file__).parents[1]}", os.pathsep
    )
    return save_checkpoint(tmp_path / "model", SANDWICH)


def test_a_window_laps_its_ring_and_agrees_with_transformers(sandwich, platform):
    source, ids = resolve(sandwich), random_ids(1400)
    network = Network(source.plugin, source.config, Build("float32"), select_platform(platform))
    assert [c.shape(99, 1)[0] for c in network.runner.caches(0).values()] == [640, 640]
    logits = zoo_core.load(sandwich, platform=platform, dtype="float32").logits(ids)
    expected = transformers_logits(sandwich, ids, attn_implementation="eager")  # for the soft cap
    torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "float32", "prompt_len": 700},
        pytest.param({"quantization": "w8a8", "prompt_len": 130}, marks=pytest.mark.slow),
        pytest.param(
            {"dtype": "float32", "prompt_len": 130, "tensor_parallel_size": 2},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_sandwich_norms_biases_and_soft_caps_validate(sandwich, platform, options):
    report = zoo_core.validate(sandwich, None, platform, batch=3, decode_steps=2, **options)
    assert report.verdict == "pass", report.first_failure


@pytest.mark.slow
def test_their_kernels_agree_with_sim_and_compile(sandwich):
    source = resolve(sandwich)
    network = Network(source.plugin, source.config, Build(), select_platform("emu"))
    for _, call in captured_calls(network, sandwich, [130, 3]):
        assert_sound(call)
    compiled = {kernel.name for kernel in compile_model(source, Build())}
    assert compiled == {"attention+mlp", *network.launch.kernels}
