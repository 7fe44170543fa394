"""PyPTO's own cost model of a 910B: a slow second opinion, which has no limit on bandwidth."""

import os
import re
from pathlib import Path

import pypto


def disable_drawing(folder: Path) -> None:
    """The simulator runs `python3` on drawing scripts that take seconds, and need matplotlib."""
    pypto.set_global_config("simulation.draw_function_graph", False)
    (folder / "python3").symlink_to("/bin/true")
    os.environ["PATH"] = f"{os.environ['TILE_FWK_OUTPUT_DIR']}:{os.environ.get('PATH', '')}"


def simulated_cycles(output: Path) -> int:
    """After `run_control_flow(..., then_simulate=True)`."""
    report = (output / "CostModelSimulationOutput/_simulate.stat.report.txt").read_text()
    return int(re.findall(r"Total Cycles\.*:\s*(\d+)", report)[0])
