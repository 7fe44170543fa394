import json
import sys
from importlib import import_module
from importlib.metadata import EntryPoint, entry_points
from importlib.resources import files
from pathlib import Path
from types import ModuleType

import pluggy
import pytest

import zoo_llama
from zoo_core import Family, NamedModel, ZooError, hookimpl, hookspecs
from zoo_core.discovery.registry import Registry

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


def test_a_new_hook_breaks_no_plugin(plugin, monkeypatch):
    new = pluggy.HookspecMarker("zoo")(firstresult=True)(lambda spec: None)
    monkeypatch.setattr(hookspecs, "tile_choices", new, raising=False)
    registry = Registry([plugin("older")])
    assert registry.broken == []
    assert registry.plugins[0].call("tile_choices", spec=None) is None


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


def install(folder, name, source, requires="zoo-core"):
    """As pip would leave it."""
    info = folder / f"{name}-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\nRequires-Dist: {requires}\n")
    (info / "entry_points.txt").write_text(f"[zoo]\n{name} = {name}\n")
    (folder / f"{name}.py").write_text(source)


def test_zoo_plugins_gives_each_reason_and_a_flag_chooses_between_rivals(
    zoo, tmp_path, monkeypatch
):
    install(tmp_path, "raises", "print('noise'); raise SystemExit('\\x1b[2Jno')")
    install(tmp_path, "future", "from zoo_llama import *", "zoo-core>=99")
    install(tmp_path, "rival", "from zoo_llama import *")
    monkeypatch.syspath_prepend(tmp_path)
    status, out, _ = zoo("plugins", "--json")
    reasons = {row["name"]: row["reason"] for row in json.loads(out)}
    assert (status, reasons["zoo-qwen3"], reasons["rival"]) == (0, None, None)
    assert reasons["future"].startswith("it needs zoo-core>=99")
    assert "SystemExit: \\x1b[2Jno" in zoo("plugins")[1]
    assert "zoo-llama and rival both claim" in zoo("info", "smollm2-135m")[2]
    chosen = zoo("info", "smollm2-135m", "--plugin", "rival", "--json")[1]
    assert json.loads(chosen)["plugin"] == "rival"


def test_a_known_model_type_names_the_package_to_install():
    with pytest.raises(ZooError, match="The package zoo-deepseek-v4 serves it"):
        Registry([]).serving("deepseek_v4")


def test_the_list_of_known_plugins_has_all_of_ours():
    known = json.loads((files("zoo_core.discovery") / "known_plugins.json").read_text())
    folders = (Path(__file__).parents[2] / "plugins").iterdir()
    ours = [Registry().only(f"zoo-{folder.name}").plugins[0] for folder in folders]
    assert known.keys() == {plugin.distribution for plugin in ours}
    for plugin in ours:
        assert known[plugin.distribution]["model_types"] == plugin.family.model_types
        for model in plugin.family.models:
            assert f"the package {plugin.distribution}." in str(
                Registry([]).unknown_model(model.name)
            )


def test_a_model_whose_plugin_is_not_installed_names_the_package(zoo, monkeypatch):
    only_qwen3 = entry_points(group="zoo", name="qwen3")
    monkeypatch.setattr("zoo_core.discovery.registry.entry_points", lambda group: only_qwen3)
    status, _, error = zoo("run", "deepseek-v3.2", "--validate")
    assert (status, "zoo-deepseek-v3-2" in error) == (2, True)
    assert "Did you mean" in zoo("info", "qwen3-15b")[2]


def test_each_plugin_exports_the_hooks_that_it_writes_out():
    for file in (Path(__file__).parents[2] / "plugins").glob("*/zoo_*/hooks.py"):
        package = file.parent
        module = import_module(package.name)
        homes = {getattr(module, hook).__module__ for hook in hookspecs.REQUIRED}
        assert homes == {f"{package.name}.hooks"}
