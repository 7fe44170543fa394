"""The rules on imports that import-linter cannot express."""

import ast
import re
import tomllib
from importlib import import_module
from pathlib import Path

ROOT = Path(__file__).parent.parent
CORE = sorted(ROOT.glob("zoo_*/**/*.py"))
PLUGINS = sorted(ROOT.glob("plugins/*/zoo_*/**/*.py"))
EXAMPLE = ROOT / "examples" / "gpt2"


def matching(pattern, paths):
    assert paths
    return [path.relative_to(ROOT) for path in paths if re.search(pattern, path.read_text())]


def test_the_core_names_no_family():
    # "llama3" is a value of rope_type.
    assert matching(r"(?i)qwen|deepseek|smollm|llama(?!3)", CORE) == []


def test_only_the_adapter_touches_pyptos_private_names():
    others = [path for path in CORE + PLUGINS if not {"adapter", "kernel.py"} & {*path.parts}]
    private = r"pypto_impl|pypto(\.\w+)*(\.| import )_[a-z]|frontend\.parser|kernel\._[a-z]"
    assert matching(private, others) == []


def test_plugins_import_only_public_names():
    """import-linter holds the packages. This holds each name to its module's `__all__`."""
    private = []
    for path in [
        *PLUGINS,
        *ROOT.glob("plugins/*/tests/*.py"),
        *EXAMPLE.glob("*/*.py"),
        *ROOT.glob("zoo_runner/**/package/*.py.in"),
    ]:
        for node in ast.walk(ast.parse(path.read_text().replace("$", ""))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("zoo_core"):
                public = {
                    *getattr(import_module(node.module), "__all__", ()),
                    "layers",
                    "reference",
                }
                private += [f"{path}: {a.name}" for a in node.names if a.name not in public]
    assert private == []


def test_a_plugin_depends_on_each_plugin_that_it_imports():
    for package in ROOT.glob("plugins/*/zoo_*"):
        source = "".join(path.read_text() for path in package.rglob("*.py"))
        imported = set(re.findall(r"(?m)^ *(?:from|import) (zoo_\w+)", source)) - {package.name}
        project = tomllib.loads((package.parent / "pyproject.toml").read_text())["project"]
        required = {re.match(r"[\w-]+", line)[0] for line in project["dependencies"]}
        assert {name.replace("_", "-") for name in imported} <= required


def test_every_plugin_has_the_same_files_and_tests_that_stand_alone():
    for package in [*ROOT.glob("plugins/*/zoo_*"), EXAMPLE / "zoo_gpt2"]:
        files = {path.stem for path in package.glob("*.py")}
        assert files >= {"__init__", "published", "config", "model", "reference"}, package
    tests = sorted(ROOT.glob("plugins/*/tests/*.py"))
    assert matching(r"(from|import) (support|zoo_runner|zoo_ascend)", tests) == []


def test_the_example_is_short():
    files = [*EXAMPLE.rglob("*.py"), EXAMPLE / "pyproject.toml"]
    assert 50 < sum(len(path.read_text().splitlines()) for path in files) <= 150


def test_the_core_is_small():
    files = ROOT.glob("zoo_core/**/*.py")
    assert 1000 < sum(len(path.read_text().splitlines()) for path in files) <= 9000


def test_one_torch_function_mode_sees_a_forward_pass():
    others = [path for path in CORE + PLUGINS if "stand_in" not in path.parts]
    modes = r"class \w+\([^)]*Torch(Function|Dispatch)Mode"
    assert matching(modes, others) == [Path("zoo_runner/execution/recorder.py")]
    assert matching(r"""platform\.run = |\[["']run["']\] = |attr\(\S*platform""", others) == []


def test_nothing_probes_a_kernel_for_its_attributes():
    probe = r"""(has|get)attr\([^\n]*["'](op|parts|ops|naive|emit|tilings|jit)["']"""
    assert matching(probe, CORE + PLUGINS) == [Path("zoo_core/plugin/kernel.py")]  # it forwards


def test_only_the_platform_says_whether_it_is_a_card():
    runner = [path for path in CORE if "zoo_runner" in path.parts]
    # A torch op has only its tensors' device to choose a platform by.
    assert matching(r"device\.type\b", runner) == [Path("zoo_runner/execution/torch_ops.py")]
