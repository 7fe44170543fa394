"""How long zoo's own commands keep a kernel's author waiting."""

import os
import subprocess
import sys
from pathlib import Path

from zoo_core.host.cache import scratch_dir


def in_a_model() -> None:
    """An edit of Qwen3-0.6B's SwiGLU gets its verdict and its time. The first fills the cache."""
    variant = """
from zoo_core.ops import linear
from dataclasses import replace
from zoo_core.ops.tiles import jit_options
from zoo_core.ops.definition import op

@op
def swiglu(inputs, outputs, dtype):
    original = linear.swiglu(inputs, outputs, dtype).op
    return replace(original, jit_options=jit_options(cube_batch={edit}))
"""
    commands = ["run qwen3-0.6b --validate --only 0:mlp", "profile qwen3-0.6b --kernel mlp_swiglu"]
    with scratch_dir() as folder:
        for edit in (1, 2):
            (folder / "mine.py").write_text(variant.format(edit=edit))
            for command in commands:
                timed([*command.split(), "--override", f"mlp_swiglu={folder / 'mine.py'}:swiglu"])


def in_a_script() -> None:
    """The kernel guide's add and RMSNorm gets its races and its time, after each of three edits."""
    guide = Path(__file__).parents[1].joinpath("docs/kernels.md").read_text()
    script = guide.partition("cat > add_norm.py <<'END'\n")[2].partition("END\n")[0]
    with scratch_dir() as folder:
        file, report = folder / "add_norm.py", folder / "report.json"
        for edit in ("1e-6", "2e-6", "3e-6"):
            file.write_text(script.replace("1e-6", edit))
            timed(["exec", "--checks", "--profile", "--report", str(report), str(file)])


def whole_models() -> None:
    timed(["profile", "qwen3-14b"])
    timed(["bench", "qwen3-32b", "--tensor-parallel-size", "4"])


def timed(arguments: list[str]) -> None:
    before, command = os.times(), [sys.executable, "-m", "zoo_core", *arguments]
    subprocess.run(command, check=True, capture_output=True)
    _, _, user, system, wall = (now - then for now, then in zip(os.times(), before, strict=True))
    print(f"zoo {' '.join(arguments[:2])}: {wall:.1f} s, {user + system:.1f} s of CPU", flush=True)
