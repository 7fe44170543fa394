import sys
from importlib.metadata import EntryPoint
from types import ModuleType

import pytest

import zoo_llama
from zoo_core import Family, NamedModel, ZooError, hookimpl
from zoo_core.registry import Registry

HOOKS = ["checkpoint_layout", "build_kernels", "load_weights", "reference_forward", "runner_for"]


@pytest.fixture
def plugin(monkeypatch):
    def make(name, model="toy", hooks=HOOKS):
        module = ModuleType(name)
        family = Family(model_types=[name], models=[NamedModel(name=model, config={})])
        module.list_models = hookimpl(lambda: family)
        for hook in hooks:
            setattr(module, hook, hookimpl(lambda: name))
        monkeypatch.setitem(sys.modules, name, module)
        return EntryPoint(name, name, "zoo")

    return make


def test_only_the_owner_is_called(plugin):
    registry = Registry([plugin("first", "a"), plugin("second", "b")])
    assert registry.named("A")[0].call("build_kernels", spec=None) == "first"
    assert registry.serving("second").call("build_kernels", spec=None) == "second"


def test_a_broken_plugin_harms_no_other(plugin):
    points = [
        EntryPoint("absent", "no_such_module", "zoo"),
        plugin("misspelt", hooks=[*HOOKS, "build_kernals"]),
        plugin("partial", hooks=HOOKS[1:]),
        EntryPoint("working", zoo_llama.__name__, "zoo"),
    ]
    registry = Registry(points)
    assert [model.name for _, model in registry.models()] == ["smollm2-135m"]
    reasons = {broken.distribution: broken.reason for broken in registry.broken}
    assert "no_such_module" in reasons["absent"]
    assert "build_kernals (did you mean build_kernels?)" in reasons["misspelt"]
    assert "checkpoint_layout" in reasons["partial"]


def test_two_plugins_that_claim_one_model_are_both_named(plugin):
    with pytest.raises(ZooError, match="first and second both claim the model toy"):
        Registry([plugin("first"), plugin("second")]).named("toy")
