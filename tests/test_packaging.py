"""Build every package, and install as a user would: into a clean venv outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
PROJECTS = [ROOT, *sorted(ROOT.glob("plugins/*"))]
SHORT = ["--validate", "--layers", "1", "--prompt-len", "9", "--platform", "emu"]


def run(*command, cwd=None):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def built(dist):
    for project in PROJECTS:  # each wheel is built from its sdist
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", dist, project)
    wheels = sorted(dist.glob("*.whl"))
    assert len(wheels) == len(list(dist.glob("*.tar.gz"))) == len(PROJECTS)
    for wheel in wheels:
        package, names = wheel.name.partition("-")[0], zipfile.ZipFile(wheel).namelist()
        assert {name.split("/")[0].partition("-")[0] for name in names} == {package}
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


def test_wheels_a_scaffold_and_a_git_url_install_and_validate(tmp_path):
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    python, zoo = tmp_path / "venv/bin/python", tmp_path / "venv/bin/zoo"

    def pip(*arguments):
        run(sys.executable, "-m", "pip", "--python", python, *arguments, cwd=tmp_path)

    def plugins():
        return {p["name"]: p["status"] for p in json.loads(run(zoo, "plugins", "--json"))}

    pip("install", "--no-compile", "torch==2.13.0")
    pip("install", "--no-compile", "--find-links", built(tmp_path / "dist"), "zoo-qwen3")
    assert plugins() == {"zoo-qwen3": "ok"}
    assert "PASS" in run(zoo, "run", "qwen3-0.6b", *SHORT, cwd=tmp_path)

    run(zoo, "new-plugin", "my-model", cwd=tmp_path)
    pip("install", "--editable", "./zoo-my-model[test]")
    assert "PASS" in run(zoo, "run", "my-model-tiny", "--validate", cwd=tmp_path)
    assert "skipped" not in run(python, "-m", "pytest", cwd=tmp_path / "zoo-my-model")

    pip("uninstall", "--yes", "zoo-core", "zoo-qwen3", "zoo-my-model")
    url = repository(tmp_path / "repository")
    pip("install", url, f"{url}#subdirectory=plugins/llama")
    assert plugins() == {"zoo-llama": "ok"}
    assert "PASS" in run(zoo, "run", "smollm2-135m", *SHORT, cwd=tmp_path)
