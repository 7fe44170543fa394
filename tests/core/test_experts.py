"""Routers, and experts with biases, an activation and a layout of a plugin's own."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional

from zoo_ascend.platforms import select_platform
from zoo_core import ZooError, layers
from zoo_core.layers import FusedExperts
from zoo_core.ops.activations import GatedActivation
from zoo_core.ops.routing import Routing
from zoo_core.plugin import Chunk, DecoderConfig, Spec, Step, Stored
from zoo_core.plugin.layout import stored_elements
from zoo_core.reference import through_int8
from zoo_runner.checkpoint.reader import SafetensorsCheckpoint
from zoo_runner.checkpoint.synthetic import write_synthetic
from zoo_runner.execution.launcher import BoundKernels

SPEC = Spec({}, torch.float32)
SQUARED = GatedActivation(*[lambda gate, up: gate * gate - up] * 2)


def loaded(module, folder, platform):
    """A function that runs the module on synthetic weights, and those weights in FP32."""
    write_synthetic(folder, {}, module.layout("m"), seed=0)
    checkpoint = SafetensorsCheckpoint(folder, module.layout("m"))
    launch = BoundKernels(module.kernels(), select_platform(platform))
    weights = {name: launch.place(t) for name, t in module.weights(checkpoint, "m").items()}
    caches = {n: launch.blank(c.shape(1, 1), c.dtype) for n, c in module.caches().items()}

    def run(*inputs, start=0):
        step = Step([Chunk([0] * len(inputs[0]), start, [0])], launch.platform.device)
        return module.bind(launch, weights, caches, step)(*map(launch.place, inputs))

    stored = load_file(next(folder.glob("*.safetensors")))
    return run, {name.removeprefix("m."): tensor.float() for name, tensor in stored.items()}


@pytest.mark.parametrize(
    ("fused", "int8"),
    [(None, False), (FusedExperts(), False), (FusedExperts(True, interleaved=True), True)],
)
def test_experts_with_biases_and_an_activation_in_each_layout(tmp_path, platform, fused, int8):
    options = {"bias": True, "activation": SQUARED, "fused": fused, "limit": 1.5}
    experts = layers.RoutedExperts(32, 96, 3, 2, replace(SPEC, int8=int8), **options)
    run, stored = loaded(experts, tmp_path, platform)
    rounded = through_int8 if int8 else torch.clone

    def project(x, name, expert):
        if not fused:
            matrix, bias = (stored[f"{expert}.{name}_proj.{leaf}"] for leaf in ("weight", "bias"))
            return matrix @ x + bias
        stack = "down_proj" if name == "down" else "gate_up_proj"
        matrix = stored[stack][expert].T if fused.transposed else stored[stack][expert]
        y = rounded(matrix) @ rounded(x) + stored[f"{stack}_bias"][expert]
        if name == "down":
            return y
        return (y.view(-1, 2).T if fused.interleaved else y.view(2, -1))[int(name == "up")]

    torch.manual_seed(0)
    x, base, weights = torch.randn(5, 32), torch.randn(5, 32), torch.rand(5, 2)
    picks, expected = torch.rand(5, 3).argsort()[:, :2].int(), base.clone()
    for token, own in enumerate(picks.tolist()):
        for expert, weight in zip(own, weights[token], strict=True):
            gate, up = (project(x[token], name, expert) for name in ("gate", "up"))
            inner = gate.clamp(max=1.5) ** 2 - up.clamp(-1.5, 1.5)
            expected[token] += weight * project(inner, "down", expert)
    torch.testing.assert_close(run(x, base, picks, weights).cpu(), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("scores", "kept", "score_bias"),
    [("softmax", 2, "extra"), ("sigmoid", 2, None), ("sigmoid", None, "extra")],
)
def test_a_router_against_its_definition(tmp_path, platform, scores, kept, score_bias):
    routing = Routing(24, 3, scores, False, 2.5, n_group=3, topk_group=kept)
    router = layers.Router(32, routing, SPEC, bias=True, score_bias=score_bias)
    run, stored = loaded(router, tmp_path, platform)
    x = torch.randn(19, 32, generator=torch.Generator().manual_seed(0))
    logits = x @ stored["weight"].T + stored["bias"]
    values = logits.softmax(1) if scores == "softmax" else logits.sigmoid()
    ranked = (values + stored.get("extra", 0)).view(19, 3, 8)
    if kept:
        ranked[range(19), ranked.topk(2).values.sum(2).argmin(1)] = -9
    expected = ranked.flatten(1).topk(3).indices
    picks, weights = run(x)
    assert picks.tolist() == expected.tolist()
    torch.testing.assert_close(weights.cpu(), 2.5 * values.gather(1, expected))


def test_a_convolution_with_a_bias_keeps_its_inputs_between_steps(tmp_path, platform):
    convolution = layers.CausalConv1d([16, 8], 3, SPEC, bias=True, activation=None)
    run, stored = loaded(convolution, tmp_path, platform)
    x = torch.randn(24, 24)
    expected = functional.conv1d(x.T, stored["weight"], stored["bias"], padding=2, groups=24).T
    ours = [run(x[start:end], start=start) for start, end in ((0, 20), (20, 21), (21, 24))]
    torch.testing.assert_close(torch.cat(ours).cpu(), expected[:24])


def test_a_raw_tensor_is_drawn_read_and_counted_as_its_plugin_says(tmp_path):
    raw = Stored(shape=(3, 500), dtype=torch.uint8, choices=(7, 200), parameters_per_element=2)
    write_synthetic(tmp_path, {}, {"codes": raw}, seed=0)
    checkpoint = SafetensorsCheckpoint(tmp_path, {"codes": raw})
    assert checkpoint.entry("codes", 1).unique().tolist() == [7, 200]
    assert checkpoint.entry("codes", 2).equal(checkpoint.read("codes", torch.uint8)[2])
    assert stored_elements({"codes": raw}) == 3000
    with pytest.raises(ZooError, match=r"codes is torch\.uint8, but should be torch\.int8"):
        SafetensorsCheckpoint(tmp_path, {"codes": replace(raw, dtype=torch.int8)})


def test_only_a_config_that_claims_a_quant_method_takes_it():
    class Claiming(DecoderConfig, frozen=True):
        quant_methods = ("mine",)

    sizes = ("vocab_size", "hidden_size", "num_hidden_layers", "max_position_embeddings")
    config = dict.fromkeys(sizes, 8) | {"quantization_config": {"quant_method": "mine"}}
    assert Spec(config, torch.float32).parse(Claiming).quant_method == "mine"
    with pytest.raises(ZooError, match="quant_method is 'mine', which is not supported"):
        Spec(config, torch.float32).parse(DecoderConfig)
