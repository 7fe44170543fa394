"""A listed model's reference outputs are kept between runs, and are never stale."""

import os
import shutil
import subprocess
import sys
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest
from support.checkpoints import TINY_QWEN3

import zoo_core
import zoo_qwen3
from zoo_core.discovery.registry import Registry
from zoo_runner.validation.expected import goldens
from zoo_runner.validation.expected.provenance import ReferenceCode

SMALL = {"layers": 1, "prompt_len": 3, "batch": 1, "decode_steps": 0}
SHORTCUT = """
from zoo_core import Family, FamilyHooks
from zoo_copy.published import MODELS

hooks = FamilyHooks(
    Family(model_types=["qwen3"], models=MODELS),
    model="zoo_copy.model:decoder",
    reference="zoo_copy.reference:reference",
)
"""


def append(file, text, before_the_start=True):
    with file.open("a") as opened:
        opened.write(text)
    if before_the_start:
        os.utime(file, (0, 0))


@pytest.fixture(params=["as shipped", "with FamilyHooks"])
def package(request, monkeypatch, tmp_path):
    """A copy of zoo-qwen3 to edit, whose reference imports a module from outside it."""
    copy = shutil.copytree(Path(zoo_qwen3.__file__).parent, tmp_path / "zoo_copy")
    if request.param == "with FamilyHooks":
        (copy / "__init__.py").write_text(SHORTCUT)
    for file in copy.rglob("*.py"):
        file.write_text(file.read_text().replace("zoo_qwen3", "zoo_copy"))
        os.utime(file, (0, 0))
    append(copy / "published.py", f"MODELS = [NamedModel(name='copy', config={TINY_QWEN3})]\n")
    append(copy / "reference.py", "from . import helper\n")
    append(copy / "helper.py", "import zoo_elsewhere\n")
    append(tmp_path / "zoo_elsewhere.py", "")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("ZOO_CACHE_DIR", str(tmp_path / "cache"))
    points = [EntryPoint("copy", "zoo_copy", "zoo")]
    monkeypatch.setattr("zoo_runner.execution.source.Registry", lambda: Registry(points))
    monkeypatch.setattr("zoo_runner.validation.run._versions", lambda source: {})
    yield copy
    for name in [name for name in sys.modules if name.startswith(("zoo_copy", "zoo_elsewhere"))]:
        del sys.modules[name]


def validated(**options):
    report = zoo_core.validate("copy", **SMALL, **options)
    assert report.verdict == "pass"
    return report


def test_an_edit_to_the_references_code_counts_and_one_to_a_kernel_does_not(package):
    (plugin,) = Registry([EntryPoint("copy", "zoo_copy", "zoo")]).plugins
    assert not [file for file in ReferenceCode(plugin).files if file.parent.name == "ops"]
    identities = [ReferenceCode(plugin).identity()]
    for name in ("model.py", "kernels/qk_norm_rope.py", "tiles.json"):
        append(package / name, " ", before_the_start=False)
    assert ReferenceCode(plugin).identity() == identities[0]
    for name in ("reference.py", "helper.py", "../zoo_elsewhere.py", "table.json"):
        append(package / name, "# edited\n")
        identities.append(ReferenceCode(plugin).identity())
    assert len(set(map(repr, filter(None, identities)))) == 5
    os.utime(package / "helper.py")  # what runs may no longer be what is on disk
    assert ReferenceCode(plugin).identity() is None


@pytest.mark.slow
@pytest.mark.parametrize("package", ["as shipped"], indirect=True)
def test_they_are_kept_until_the_code_or_the_input_changes(package):
    assert [validated(seed=seed).reference_cached for seed in (0, 0, 1)] == [False, True, False]
    append(package / "helper.py", "# edited\n")
    assert not validated().reference_cached


@pytest.mark.slow
@pytest.mark.parametrize("package", ["as shipped"], indirect=True)
def test_goldens_say_when_the_reference_or_transformers_changed(package, tmp_path, monkeypatch):
    data, then = tmp_path / "data", goldens.version("transformers")
    validated(save_data=data)
    append(package / "model.py", "# edited")
    assert validated(golden_data=data).warnings == []
    append(package / "reference.py", "# edited")
    monkeypatch.setattr(goldens, "version", lambda name: "9.9")
    older, changed = validated(golden_data=data).warnings
    assert f"transformers {then}, and this is 9.9" in older
    assert "reference has changed" in changed


@pytest.mark.slow
def test_a_reference_that_now_raises_is_not_answered_from_the_cache(tmp_path):
    package = shutil.copytree(Path(zoo_qwen3.__file__).parent, tmp_path / "zoo_qwen3")
    append(package / "published.py", f"MODELS = [NamedModel(name='small', config={TINY_QWEN3})]\n")
    command = [sys.executable, "-m", "zoo_core", "run", "small", "--validate", "--prompt-len", "3"]

    def run():
        env = {**os.environ, "PYTHONPATH": str(tmp_path)}
        return subprocess.run(command, env=env, capture_output=True, text=True)

    for file in package.rglob("*.py"):
        os.utime(file, (0, 0))
    assert "from an earlier run" not in run().stdout.splitlines()[-1]
    assert "reference outputs from an earlier run" in run().stdout.splitlines()[-1]
    append(package / "reference.py", "raise RuntimeError('edited')\n")
    assert "edited" in run().stderr
