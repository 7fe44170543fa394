"""Build every package, and install as a user would: into a clean venv outside the checkout."""

import json
import shutil
import subprocess
import sys
import tarfile
import zipfile
from importlib.metadata import version
from pathlib import Path

import torch
from support.pages import ROOT, run_page

PROJECTS = [ROOT, *sorted(ROOT.glob("plugins/*"))]
SHORT = ["--validate", "--layers", "1", "--prompt-len", "9", "--platform", "emu"]


def run(*command, cwd=None):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def built(dist):
    for project in PROJECTS:  # each wheel is built from its sdist
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", dist, project)
    wheels = sorted(dist.glob("*.whl"))
    assert len(wheels) == len(list(dist.glob("*.tar.gz"))) == len(PROJECTS)
    for wheel in wheels:
        package, names = wheel.name.partition("-")[0], zipfile.ZipFile(wheel).namelist()
        others = {"zoo_ascend", "zoo_runner"} if package == "zoo_core" else set()
        assert {name.split("/")[0].partition("-")[0] for name in names} == {package, *others}
        assert f"{package}/py.typed" in names
        assert any(name.endswith("licenses/LICENSE") for name in names)
    with tarfile.open(next(dist.glob("zoo_core-*.tar.gz"))) as sdist:
        assert not [name for name in sdist.getnames() if "/plugins/" in name]
    return dist


def repository(folder):
    """Of the files as they are now, committed or not."""
    junk = shutil.ignore_patterns(".*", "__pycache__", "dist", "tests")
    shutil.copytree(ROOT, folder, ignore=junk)
    author = ("-c", "user.name=zoo", "-c", "user.email=zoo@example.invalid")
    for command in (("init",), ("add", "."), (*author, "commit", "--no-gpg-sign", "-m", "Test")):
        run("git", *command, cwd=folder)
    return f"git+{folder.as_uri()}"


def borrow_dependencies(venv):
    """Installing torch again takes minutes, so only `make test-all` starts from nothing."""
    (own,) = venv.glob("lib/*/site-packages")
    for package in Path(torch.__file__).parent.parent.iterdir():
        # A borrowed package brings no command.
        installed_anew = "zoo" in package.name or package.name.startswith(("pytest", "_pytest"))
        # pip would replace another release of PyPTO through the link, in this very environment.
        installed_anew |= package.name.startswith("pypto") and version("pypto") != "0.2.0"
        if not installed_anew and not (own / package.name).exists():
            (own / package.name).symlink_to(package)


def test_wheels_the_plugin_guide_and_a_git_url_install_and_validate(
    tmp_path, monkeypatch, request, tiny
):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    quick = "not slow" in request.config.getoption("markexpr")
    if quick:
        monkeypatch.setenv("PYTEST_ADDOPTS", "-k 'hooks or light or from_pretrained'")
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    programs = tmp_path / "venv/bin"
    zoo = programs / "zoo"

    def pip(*arguments):
        run(programs / "pip", *arguments, cwd=tmp_path)

    def plugins():
        return {p["name"]: p["status"] for p in json.loads(run(zoo, "plugins", "--json"))}

    if quick:
        borrow_dependencies(tmp_path / "venv")
    else:
        pip("install", "--no-compile", "torch==2.13.0")
    pip("install", "--no-compile", "--find-links", built(tmp_path / "dist"), "zoo-qwen3")
    assert plugins() == {"zoo-qwen3": "ok"}
    assert "PASS" in run(zoo, "run", tiny, *SHORT, cwd=tmp_path)

    pip("install", "--no-compile", "--find-links", tmp_path / "dist", "zoo-deepseek-v4")
    assert plugins() == dict.fromkeys(["zoo-deepseek-v3-2", "zoo-deepseek-v4", "zoo-qwen3"], "ok")
    pip("uninstall", "--yes", "zoo-deepseek-v3-2", "zoo-deepseek-v4")

    if not quick:
        pip("install", "--no-deps", ROOT / "examples/gpt2")
    printed = run_page("plugins.md", tmp_path, programs, consoles=not quick)
    assert "PASS" in printed
    assert "skipped" not in printed

    if quick:
        return
    pip("uninstall", "--yes", "zoo-core", "zoo-qwen3", "zoo-my-model", "zoo-gpt2")
    url = repository(tmp_path / "repository")
    pip("install", url, f"{url}#subdirectory=plugins/llama")
    assert plugins() == {"zoo-llama": "ok"}
    assert "PASS" in run(zoo, "run", "smollm2-135m", *SHORT, cwd=tmp_path)
