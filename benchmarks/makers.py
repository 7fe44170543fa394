"""Run the examples and tests of PyPTO's makers, unmodified, through `zoo exec --checks`.

Usage: python benchmarks/makers.py PYPTO_SOURCE_TREE [examples] [models] [ops]

A test counts only if it passes, and fails once the kernels' outputs are zeroed.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

from zoo_core.host.cache import scratch_dir

SUITES = ("examples", "models", "ops")
WORKER = Path(__file__).resolve().with_name("makers_worker.py")


def outcomes(tree: Path, suite: str) -> dict[str, str]:
    with scratch_dir() as folder:
        log = folder / "outcomes.jsonl"
        command = [sys.executable, "-m", "zoo_core", "exec", "--checks", str(WORKER)]
        run = subprocess.run(
            [*command, str(tree), suite, str(log)],
            cwd=folder,
            env={**os.environ, "PYTHONDONTWRITEBYTECODE": "1"},  # the tree stays as it is
            capture_output=True,
            check=False,
        )
        if run.returncode:
            sys.exit(run.stderr.decode(errors="replace"))
        return dict(map(json.loads, log.read_text().splitlines()))


def report(tree: Path, suite: str) -> None:
    found = outcomes(tree, suite)
    counts = {kind: [*found.values()].count(kind) for kind in ("counted", "blind", "skipped")}
    failed = {name: why for name, why in found.items() if why not in counts}
    print(
        f"{suite}: {counts['counted']} pass, and fail with zeroed outputs; {counts['blind']} pass "
        f"either way; {counts['skipped']} are skipped by their authors; {len(failed)} fail",
        flush=True,
    )
    for name, why in failed.items():
        print(f"  {name}: {why}", flush=True)


if __name__ == "__main__":
    if len(sys.argv) < 2 or not set(sys.argv[2:]) <= set(SUITES):
        sys.exit(__doc__)
    source = Path(sys.argv[1]).resolve()
    if not (source / "python/tests/st").is_dir():
        sys.exit(f"{source} is not PyPTO's source tree: it has no python/tests/st")
    for chosen in sys.argv[2:] or SUITES:
        report(source, chosen)
