"""`zoo exec --report`, `--trace` and `--plot`, each in a new process."""

import json
import subprocess
import sys

import pytest

SCRIPT = """\
import pypto, torch, torch_npu

@pypto.frontend.jit()
def scaled(
    x: pypto.Tensor([pypto.DYNAMIC, 256], pypto.DT_FP32),
    out: pypto.Tensor([pypto.DYNAMIC, 256], pypto.DT_FP32),
):
    for row in pypto.loop(0, {end}, 16):
        pypto.set_vec_tile_shapes(16, 256)
        tile = pypto.exp(pypto.view(x, [16, 256], [row, 0]))
        out[row:, 0:] = tile * 2.0

x = torch.randn(40, 256, device="npu")
for _ in range(2):
    scaled(x, torch.empty_like(x))
"""
FUNCTION = """\
import pypto, torch

x, out = (pypto.tensor([32, 64], pypto.DT_FP32, name) for name in ("x", "out"))
with pypto.function("doubled", x, out):
    for _ in pypto.loop(1):
        pypto.set_vec_tile_shapes(16, 64)
        out.move(x * 2.0)
given = torch.ones(32, 64), torch.ones(32, 64)
pypto.runtime._device_run_once_data_from_host(*map(pypto.from_torch, given))
"""


def reported(folder, script, *options):
    (folder / "k.py").write_text(script)
    command = [sys.executable, "-m", "zoo_core", "exec", "--report", "r.json", *options, "k.py"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    report = json.loads((folder / "r.json").read_text())
    assert (report["format_version"], report["status"]) == (1, done.returncode), done.stderr
    return report, done.stdout


def test_time_by_source_line_with_a_trace_and_a_plot(tmp_path):
    script = SCRIPT.format(end="x.shape[0]")
    report, out = reported(tmp_path, script, "--checks", "--trace", "tasks", "--plot", "p.svg")
    (kernel,) = report["kernels"]
    assert (report["status"], kernel["name"], kernel["launches"]) == (0, "scaled", 2)
    assert kernel["floor_microseconds"] == pytest.approx(2 * 40 * 256 * 4 / 768 / 1800, rel=0.01)
    assert (kernel["bound"], kernel["races"]) == ("launch", [])
    busy = {line["source"].rpartition(":")[2]: line["busy_cycles"] for line in kernel["lines"]}
    assert busy["10"]["load"] > 0 == busy["10"]["store"]
    assert busy["11"]["store"] > 0 == busy["11"]["load"]
    assert "critical path" in out
    assert "k.py:10" in (tmp_path / "p.svg").read_text()
    assert json.loads((tmp_path / "tasks/01-scaled.perfetto.json").read_text())["traceEvents"]


def test_a_script_that_fails_still_gets_its_report(tmp_path):
    report, _ = reported(tmp_path, SCRIPT.format(end="x.shape[0] // 16 * 16"), "--checks")
    finding = next(f for f in report["kernels"][0]["findings"] if f["kind"] == "unwritten")
    assert (report["status"], finding["severity"]) == (1, "error")
    assert finding["source"].endswith("k.py:11")
    assert "out[32, 0] was never written" in finding["message"]
    assert finding["remedy"]


@pytest.mark.slow
def test_the_function_form_is_timed(tmp_path):
    (kernel,) = reported(tmp_path, FUNCTION, "--profile")[0]["kernels"]
    assert kernel["microseconds"] > kernel["floor_microseconds"] > 0


CUSTOM_OP = """
library = torch.library.Library("mine", "FRAGMENT")
library.define("scaled(Tensor x) -> Tensor")
library.impl("scaled", lambda x: torch.empty_like(x), "Meta")

@torch.library.impl(library, "scaled", "NPU")
def launch(x):
    scaled(x, out := torch.empty_like(x))
    return out

import torchair
from torchair.configs.compiler_config import CompilerConfig

config = CompilerConfig()
config.mode = "reduce-overhead"
backend = torchair.get_npu_backend(compiler_config=config)
compiled = torch.compile(lambda x: torch.ops.mine.scaled(x) + 1, fullgraph=True, backend=backend)
torch.testing.assert_close(compiled(x).cpu(), x.cpu().exp() * 2 + 1)
"""


@pytest.mark.slow
def test_a_scripts_own_torch_op_runs_under_torchair(tmp_path):
    report, _ = reported(tmp_path, SCRIPT.format(end="x.shape[0]") + CUSTOM_OP, "--checks")
    assert (report["status"], report["kernels"][0]["launches"]) == (0, 3)
