"""What was written against a released commit keeps working. Additions are always allowed."""

import inspect
import io
import json
import os
import subprocess
import sys
import tarfile
import tomllib
from pathlib import Path
from string import Template

import pytest
from support import surface

TESTS = Path(__file__).parent
RELEASES = {file.stem: json.loads(file.read_text()) for file in TESTS.glob("data/released/*.json")}
TEMPLATES = {"3371518": "zoo_core/scaffold/template", "3ff4247": "zoo_core/cli/scaffold/template"}
P = inspect.Parameter


def parsed(signature):
    return inspect.signature(eval(f"lambda {signature[1:-1]}: None")).parameters


def breaks(old, new):
    """Why a call that fitted the `old` parameters may not fit the `new`, if it may not."""
    if old is None:
        return None
    if new is None:
        return "it can no longer be called"
    before, now = parsed(old), parsed(new)
    for index, (name, was) in enumerate(before.items()):
        if name not in now:
            return f"{name} is gone"
        moved = list(now).index(name) != index or now[name].kind != was.kind
        if was.kind < P.KEYWORD_ONLY and moved:
            return f"{name} has moved"
        if was.default is not P.empty and now[name].default != was.default:
            return f"{name} has another default"
    for name, p in now.items():
        starred = p.kind in (P.VAR_POSITIONAL, P.VAR_KEYWORD)
        if name not in before and p.default is P.empty and not starred:
            return f"{name} is newly required"
    return None


def assert_kept(released, today):
    problems = {
        name: breaks(old, today[name]) if name in today else "it is gone"
        for name, old in released.items()
    }
    assert {name: why for name, why in problems.items() if why} == {}


@pytest.mark.parametrize(
    ("new", "problem"),
    [
        ("(a, b=1, d=2, *, e=3, c=None, **more)", None),
        ("(a=0, b=1, c=None)", None),
        ("(a, renamed=1, *, c=None)", "b is gone"),
        ("(a, d=2, b=1, *, c=None)", "b has moved"),
        ("(a, *, b=1, c=None)", "b has moved"),
        ("(a, b, *, c=None)", "b has another default"),
        ("(a, b=1, *, c=None, d)", "d is newly required"),
    ],
)
def test_only_additions_count_as_compatible(new, problem):
    assert breaks("(a, b=1, *, c=None)", new) == problem


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return surface.checkpoint(tmp_path_factory.mktemp("released"))


@pytest.fixture(scope="module", params=sorted(RELEASES))
def commit(request):
    return request.param


@pytest.fixture
def released(commit):
    return RELEASES[commit]


def test_the_public_names_are_still_public(released):
    assert set(released["public"]) <= set(surface.public_names())


def test_the_names_that_plugins_import_keep_their_signatures(released):
    paths = [name for name in released["names"] if "." not in name.partition(":")[2]]
    today = {name: found for path in paths for name, found in surface.described(path).items()}
    today["zoo_core.plugin:Kernel"] = "(*args, **kwargs)"  # it was Any, which cannot be called
    assert_kept(released["names"], today)


def test_the_returned_objects_keep_their_members(checkpoint):
    today = surface.returned_objects(checkpoint)
    for released in RELEASES.values():
        assert_kept(released["returned"], today)


def test_the_hooks_keep_their_arguments(released):
    today = surface.hooks()
    for hook, arguments in released["hooks"].items():
        assert set(arguments) <= set(today[hook]), hook


def test_the_commands_keep_their_flags(released):
    today = surface.flags()
    # Left out, it is still 32768 on a CPU. On a card the cache takes the free memory.
    assert today["serve --cache-tokens"]["default"] is None
    today["serve --cache-tokens"]["default"] = 32768
    for flag, was in released["flags"].items():
        now = today[flag]
        assert set(was["choices"]) <= set(now["choices"]), flag
        assert (now["default"], now["envvar"]) == (was["default"], was["envvar"]), flag
    commands = {flag.split()[0] for flag in released["flags"]}
    required = {f for f, now in today.items() if now["required"] and f.split()[0] in commands}
    assert required <= {flag for flag, was in released["flags"].items() if was["required"]}


@pytest.mark.parametrize(
    "command",
    [
        *surface.QUICK_COMMANDS,
        *(pytest.param(command, marks=pytest.mark.slow) for command in surface.SLOW_COMMANDS),
    ],
)
def test_the_commands_keep_their_json_fields(checkpoint, command):
    pinned = {field for one in RELEASES.values() for field in one["json"].get(command, ())}
    assert pinned
    assert pinned <= set(surface.json_fields(command, checkpoint))


def test_the_routes_keep_their_fields(checkpoint):
    today = surface.routes(checkpoint)
    for released in RELEASES.values():
        for route, fields in released["routes"].items():
            assert set(fields) <= set(today[route]), route


@pytest.fixture(scope="module")
def released_plugins(commit, tmp_path_factory):
    """The PYTHONPATH under which the released plugins and scaffold shadow the installed ones."""
    root, template = tmp_path_factory.mktemp("plugins"), TEMPLATES[commit]
    archive = subprocess.run(
        ["git", "archive", commit, "plugins", template], cwd=TESTS.parent, capture_output=True
    )
    assert archive.returncode == 0, f"this test needs the full git history: {archive.stderr}"
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(root, filter="data")
    words = {"name": "toy", "model_type": "toy", "package": "zoo_toy", "core_range": ">=0.1,<0.2"}
    for source in (root / template).rglob("*.in"):
        name = str(source.relative_to(root / template).with_suffix(""))
        target = root / "plugins" / "toy" / name.replace("package", "zoo_toy")
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(Template(source.read_text()).substitute(words))
    plugins = sorted((root / "plugins").iterdir())
    for plugin in plugins:  # as pip would install it
        project = tomllib.loads((plugin / "pyproject.toml").read_text())["project"]
        info = plugin / f"{project['name'].replace('-', '_')}-0.1.0.dist-info"
        info.mkdir()
        needs = "".join(f"Requires-Dist: {need}\n" for need in project["dependencies"])
        (info / "METADATA").write_text(f"Name: {project['name']}\nVersion: 0.1.0\n{needs}")
        ((point, module),) = project["entry-points"]["zoo"].items()
        (info / "entry_points.txt").write_text(f"[zoo]\n{point} = {module}\n")
    return os.pathsep.join(map(str, plugins))


@pytest.mark.parametrize(
    "variant",
    ["plain", *(pytest.param(name, marks=pytest.mark.slow) for name in ("w8a8", "mtp", "ranks"))],
)
def test_the_released_plugins_and_scaffold_still_validate(
    released_plugins, variant, platform, tmp_path
):
    script = TESTS / "support" / "released_plugins.py"
    result = subprocess.run(
        [sys.executable, "-P", script, variant, platform, tmp_path],
        env={**os.environ, "PYTHONPATH": released_plugins},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    expected = {"plain": 6, "w8a8": 6, "mtp": 2, "ranks": 6}[variant]
    assert result.stdout.count(": pass\n") == expected
