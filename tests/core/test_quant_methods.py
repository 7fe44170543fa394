"""A plugin's own quantisation method, optional weights, and the names that were released."""

from dataclasses import replace

import pytest
import torch
from support.checkpoints import TINY_QWEN3, save_checkpoint

import zoo_core
from zoo_ascend.platforms import select_platform
from zoo_core import ZooError, layers
from zoo_core.layers import Matrix, QuantMethod, W8A8OnLoad, if_stored, weight
from zoo_core.ops.norm import rms_norm
from zoo_core.plugin import QuantConfig, Spec, Stored
from zoo_runner.execution.launcher import BoundKernels

SPEC = Spec({}, torch.float32)


class Tensors(dict):
    streaming = False

    def read(self, name, dtype):
        return self[name].to(dtype)

    def stack(self, names, dtype):
        return torch.cat([self.read(name, dtype) for name in names])


class Halves(QuantMethod):
    """A matrix is stored as its even columns and its odd ones."""

    def layout(self, name, matrix):
        half = replace(matrix, shape=(matrix.shape[0], matrix.shape[1] // 2))
        return {f"{name}_even": half, f"{name}_odd": half}

    def read(self, checkpoint, names, dtype):
        halves = [checkpoint.stack([n + side for n in names], dtype) for side in ("_even", "_odd")]
        return Matrix(torch.stack(halves, -1).flatten(1))


class HalvesInW8A8(Halves, W8A8OnLoad):
    pass


def run(module, checkpoint, platform, *inputs):
    launch = BoundKernels(module.kernels(), select_platform(platform))
    weights = {name: launch.place(t) for name, t in module.weights(checkpoint).items()}
    return module.bind(launch, weights, {})(*map(launch.place, inputs)).cpu()


@pytest.mark.parametrize(
    ("kind", "method"), [("mlp", Halves()), ("mlp", HalvesInW8A8()), ("experts", Halves())]
)
def test_a_method_of_a_plugins_own_gives_what_the_usual_one_does(kind, method, platform):
    spec, inputs = replace(SPEC, int8=method.int8), [torch.randn(5, 32), torch.randn(5, 32)]
    if kind == "mlp":
        usual, own = (layers.GatedMLP(32, 64, spec, quant_method=m) for m in (None, method))
    else:
        sizes = 32, 64, 4, 2, spec
        usual, own = (layers.RoutedExperts(*sizes, quant_method=m) for m in (None, method))
        inputs += [torch.rand(5, 4).argsort()[:, :2].int(), torch.rand(5, 2)]
    whole = Tensors({name: torch.randn(stored.shape) for name, stored in usual.layout().items()})
    halves = Tensors({f"{name}_even": values[:, 0::2] for name, values in whole.items()})
    halves |= {f"{name}_odd": values[:, 1::2] for name, values in whole.items()}
    assert {n: s.shape for n, s in own.layout().items()} == {n: t.shape for n, t in halves.items()}
    assert run(own, halves, platform, *inputs).equal(run(usual, whole, platform, *inputs))


def with_biases(*names):
    return QuantConfig({}, names, aliases=lambda name: ())


class Shifted(layers.Module):
    def __init__(self):
        self.shift = if_stored("bias", weight({"bias": Stored(shape=(8,))}))
        self.norm = if_stored("bias", *(rms_norm(8, 0.1, torch.float32, bias=b) for b in (1, 0)))


@pytest.mark.parametrize("stored", [True, False])
def test_an_optional_weight_and_its_kernel_follow_the_checkpoint(stored):
    assert Shifted().layout() == {}
    module = Shifted().with_quant_config(with_biases("a.bias" if stored else "b.bias"), "a")
    assert ("a.bias" in module.layout("a")) == stored
    assert module.kernels()["norm"].op.sizes["bias"] == stored
    bound = module.bind(None, module.weights(Tensors({"a.bias": torch.ones(8)}), "a"), {})
    assert (bound.shift is not None) == stored


def test_a_module_that_overrides_typed_is_still_asked():
    class Released(layers.RMSNorm):
        def typed(self, types, prefix):
            own = super().typed(types, prefix)
            own.asked = prefix, types.rounding(f"{prefix}.weight")
            return own

    layer = layers.PreNormLayer(Released(8, 0.1, SPEC), layers.Module(), layers.Module())
    layer = layer.with_quant_config(with_biases("x.input_layernorm.bias"), "x")
    assert layer.attention_norm.asked == ("x.input_layernorm", None)
    assert "input_layernorm.bias" in layer.layout()


@pytest.mark.parametrize("name", ["silu_and_mul", "gated_product"])
def test_an_override_finds_an_op_by_its_released_name_too(tmp_path, name):
    save_checkpoint(tmp_path, TINY_QWEN3, model_type="llama", mlp_bias=True, num_hidden_layers=1)
    (tmp_path / "mine.py").write_text("def gating(width):\n    raise KeyError(width)")
    with pytest.raises(ZooError, match="KeyError: 160"):
        zoo_core.load(tmp_path, override=[f"{name}={tmp_path}/mine.py:gating"])
