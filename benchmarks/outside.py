"""Run other people's PyPTO kernels, unmodified, through `zoo exec --checks`.

Usage: python benchmarks/outside.py [--cannbot TREE] [--cann-bench TREE] [--recipes TREE]

The trees are checkouts of BobbyWeng/cannbot-ascendc-vs-pypto, hicann/cann-bench and
hicann/cann-recipes-infer. What runs is a copy of each, since their scripts write beside themselves.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from zoo_core.host.cache import scratch_dir

SWIGLU = Path(__file__).resolve().with_name("outside_swiglu.py")

Run = tuple[str, list[str | Path]]  # its name, and the arguments of `zoo exec`


def cannbot(tree: Path, copy: Path) -> Iterator[Run]:
    for operator in sorted(tree.glob("operators/*/")):
        own = copy / operator.name
        if not any(operator.glob(pattern := f"pypto/**/test_{operator.name}.py")):
            continue
        for part in ("pypto", "data/generation_scripts"):
            shutil.copytree(operator / part, own / part)
        test = next(own.glob(pattern))
        if "fromfile" in test.read_text():  # the tree holds no inputs, but a script that makes them
            generate = own / "data/generation_scripts/generate_inputs.py"
            subprocess.run([sys.executable, generate], check=True, stdout=subprocess.DEVNULL)
        yield operator.name, [test]
        shutil.rmtree(own)


def cann_bench(tree: Path, _: Path) -> Iterator[Run]:
    yield "swi_glu", [SWIGLU, tree]


def recipes(tree: Path, copy: Path) -> Iterator[Run]:
    shutil.copytree(tree / "ops/pypto_python", copy, dirs_exist_ok=True)
    for test in sorted(copy.glob("example/test_*.py")):
        yield test.stem.removeprefix("test_"), [test]


def verdict(arguments: list[str | Path], folder: Path) -> tuple[bool, list[str]]:
    """A script that launches no kernel has not passed."""
    file = folder / "report.json"
    command = [sys.executable, "-m", "zoo_core", "exec", "--checks", "--report", file, *arguments]
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "1"}
    run = subprocess.run(command, cwd=folder, env=environment, capture_output=True, check=False)
    report = json.loads(file.read_text())
    launches = sum(kernel["launches"] for kernel in report["kernels"])
    printed = run.stdout.decode(errors="replace").splitlines()
    lines = [f"{launches} launches; {printed[-1] if printed else 'it printed nothing'}"]
    if error := report["error"]:
        lines.append(f"{error['source']}: {error['type']}: {error['message'].splitlines()[:1]}")
    lines += [f"needs CANN {need['cann']}: {need['spelling']}" for need in report["needs"]]
    lines += [
        f"{finding['severity']}, {finding['source']}: {finding['message']}"
        for kernel in report["kernels"]
        for finding in kernel["findings"]
    ]
    lines = [line.replace(f"{folder}/", "") for line in lines]
    return report["status"] == 0 and launches > 0, lines


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    suites = {"cannbot": cannbot, "cann_bench": cann_bench, "recipes": recipes}
    for suite in suites:
        parser.add_argument(f"--{suite.replace('_', '-')}", type=Path, metavar="TREE")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="Only these operators.")
    given = parser.parse_args()
    if not (trees := {suite: tree for suite in suites if (tree := getattr(given, suite))}):
        parser.error("name at least one tree")
    for suite, tree in trees.items():
        results = []
        with scratch_dir() as folder:
            for name, arguments in suites[suite](tree.resolve(), folder):
                if given.only and name not in given.only:
                    continue
                passed, lines = verdict(arguments, folder)
                results.append(passed)
                print(f"{'pass' if passed else 'FAIL'} {name}:", "\n    ".join(lines), flush=True)
        if not results:
            sys.exit(f"{tree} has no such test of {suite}")
        print(f"{suite}: {sum(results)} of {len(results)} pass", flush=True)
