"""Where a user's kernel spends its time: by line, with advice and warnings."""

import inspect
import json

import pytest
import torch

import zoo_core
from zoo_runner.profiling.plots import plot_launches
from zoo_runner.profiling.traces import write_traces

# isort: split
import pypto

F32, BF16, WIDTH = pypto.DT_FP32, pypto.DT_BF16, 5120


@pypto.frontend.jit(runtime_options={"stitch_function_max_num": 128})
def add_norm(
    x: pypto.Tensor([pypto.DYNAMIC, WIDTH], BF16),
    residual: pypto.Tensor([pypto.DYNAMIC, WIDTH], BF16),
    out: pypto.Tensor([pypto.DYNAMIC, WIDTH], BF16),
    rows: int,
    tile: tuple,
):
    for row in pypto.loop(0, x.shape[0], rows):
        pypto.set_vec_tile_shapes(*tile)
        left = pypto.cast(pypto.view(x, [rows, WIDTH], [row, 0]), F32)
        total = left + pypto.cast(pypto.view(residual, [rows, WIDTH], [row, 0]), F32)
        mean = pypto.sum(total * total, -1, keepdim=True) * (1 / WIDTH)
        out[row:, 0:] = pypto.cast(total / pypto.sqrt(mean + 1e-6), BF16)


def profile(rows, tile, height=1024):
    tensors = (torch.empty(height, WIDTH, dtype=torch.bfloat16, device="meta") for _ in range(3))
    return zoo_core.profile(add_norm, *tensors, rows, tile)


def line_with(text):
    lines = inspect.getsource(inspect.getmodule(line_with)).splitlines()
    return f"{__file__}:{next(n for n, line in enumerate(lines, 1) if text in line)}"


def test_a_tile_that_spills_gets_warnings_and_its_lines_add_up(tmp_path):
    result = profile(64, (4, WIDTH))
    assert result.needed_bytes == 3 * 1024 * WIDTH * 2
    assert sum(line.bytes for line in result.lines) == result.bytes > 2 * result.needed_bytes
    assert sum(part.cycles for part in result.critical_path) == result.estimate_cycles
    spills, traffic = result.warnings
    assert spills.startswith(f"{__file__}:")
    assert "spills" in spills
    assert "times the bytes that the kernel needs" in traffic
    busy = {line.source: line.busy_cycles for line in result.lines}
    # The two loads compile to the same code, which keeps the line of one.
    loading = busy.get(line_with("left = ")) or busy[line_with("total = ")]
    assert loading["load"] > 0 == loading["cube"]
    assert busy[line_with("out[row:")]["vector"] > loading["vector"]
    write_traces([result, result], tmp_path)
    (trace,) = tmp_path.glob("*.json")
    names = {event["name"] for event in json.loads(trace.read_text())["traceEvents"]}
    assert any(name.startswith("test_advice.py:") for name in names)
    plot_launches("A norm", {"the launch": [result]}, tmp_path / "lanes.svg")
    assert "test_advice.py:" in (tmp_path / "lanes.svg").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "tile", "hint"),
    [
        (4, (1, WIDTH), "control CPU"),
        (64, (64, 64), "runs of"),
        (256, (1, WIDTH), "many and short"),
    ],
)
def test_the_advice_names_a_line_and_what_to_try(rows, tile, hint):
    (found,) = (text for text in profile(rows, tile).advice if hint in text)
    assert found.startswith(f"{__file__}:")
