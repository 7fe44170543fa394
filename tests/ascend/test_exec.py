"""`zoo exec` runs code that was written for a card, on the stand-in card."""

import os
import textwrap
from pathlib import Path

import pytest
from support import stand_in

from zoo_ascend.timing.stitches import LAUNCH_CYCLES
from zoo_core.ops.chip import CYCLES_PER_MICROSECOND

PRELUDE = """\
import sys, pypto, torch, torch_npu

@pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.NPU})
def double(x: pypto.Tensor([], pypto.DT_FP32), out: pypto.Tensor([], pypto.DT_FP32)):
    for row in pypto.loop(0, x.shape[0] // 8 * 8, 8):
        pypto.set_vec_tile_shapes(8, 32)
        out[row:, 0:] = pypto.view(x, [8, 32], [row, 0]) * 2.0
"""


@pytest.fixture
def zoo_exec(tmp_path, monkeypatch):
    """Run `script` as script.py."""

    def run(*arguments, script=""):
        Path("script.py").write_text(PRELUDE + textwrap.dedent(script))
        return stand_in.zoo_exec(*arguments)

    monkeypatch.chdir(tmp_path)
    return run


def test_a_script_gets_its_arguments_and_its_status_is_passed_on(zoo_exec):
    script = """
        x = torch.arange(512.0).view(16, 32).npu()
        out = torch.empty_like(x)
        double(x, out)
        print(sys.argv[1:], __name__, out.device, out.sum().item())
        sys.exit(7)
    """
    status, out, err = zoo_exec("script.py", "--checks", "-m", "--", "a b", script=script)
    assert out == "['--checks', '-m', '--', 'a b'] __main__ npu:0 261632.0\n"
    assert (status, err) == (7, "No card was used: zoo ran 1 kernel launch on its emulator.\n")
    assert os.listdir() == ["script.py"]


@pytest.mark.parametrize("arguments", [["absent.py"], ["-m", "absent"], ["-m", "json.absent"]])
def test_what_does_not_exist_is_named(zoo_exec, arguments):
    status, _, err = zoo_exec(*arguments)
    assert status == 2
    assert f" {arguments[-1]}\n" in err


def test_an_op_that_the_stand_in_lacks_is_named_with_the_scripts_line(zoo_exec):
    status, _, err = zoo_exec("script.py", script="torch_npu.npu_rotary_mul()")
    assert status == 1
    assert 'script.py", line 8' in err
    assert "stand-in card has no torch_npu.npu_rotary_mul" in err
    assert err.count("File ") == 1


def test_checks_stop_at_an_output_that_nobody_wrote(zoo_exec):
    script = "double(torch.ones(9, 32, device='npu'), torch.empty(9, 32, device='npu'))"
    assert zoo_exec("script.py", script=script)[0] == 0
    status, _, err = zoo_exec("--checks", "script.py", script=script)
    assert status == 1
    assert "script.py:7: out[8, 0] was never written" in err


def test_a_profile_ends_with_each_kernels_simulated_time(zoo_exec):
    script = """
        for _ in range(3):
            double(torch.ones(64, 32, device="npu"), torch.empty(64, 32, device="npu"))
        sys.exit(5)
    """
    status, out, _ = zoo_exec("--profile", "script.py", script=script)
    assert status == 5
    assert "Simulated" in out
    name, source, launches, mean, floor, total, bound = out.splitlines()[-1].split()
    assert (name, Path(source).name, launches, bound) == ("double", "script.py:3", "3", "launch")
    assert float(total) == pytest.approx(3 * float(mean), abs=0.2)
    assert float(mean) > LAUNCH_CYCLES / CYCLES_PER_MICROSECOND > float(floor)


def test_a_pytest_suite_runs(zoo_exec):
    suite = Path(__file__).parents[1] / "support/for_a_card.py"
    options = ["-q", "-p", "no:cacheprovider", "--noconftest", "-c", os.devnull, "--capture=sys"]
    status, out, err = zoo_exec("--checks", "-m", "pytest", *options, str(suite))
    assert status == 0, out
    assert f"{suite.read_text().count('def test_')} passed" in out
    assert "No card was used" in err
