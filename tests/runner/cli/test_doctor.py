"""`zoo doctor`'s check of the pairing, `zoo doctor --card`, and a PyPTO that zoo has not tried."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import probes
from support.stand_in import zoo_exec

from zoo_ascend.graph.adapter import kernels, release
from zoo_ascend.hardware_probes import hardware_probes
from zoo_ascend.platforms import Emu
from zoo_core import ZooError
from zoo_core.host import versions
from zoo_core.host.importing import import_pypto
from zoo_core.host.privacy import anonymous
from zoo_core.plugin.kernel import Kernel
from zoo_runner.validation.self_test import examining
from zoo_runner.validation.self_test.launches import first_launches
from zoo_runner.validation.self_test.repeating import repeated_steps

ROOT = Path(__file__).parents[3]


def install(folder, name, version, /, **files):
    (info := folder / f"{name}-{version}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    (folder / name).mkdir()
    for file, text in {"__init__": "", **files}.items():
        (folder / name / f"{file}.py").write_text(text)


@pytest.mark.parametrize(
    ("cann", "pypto", "torch_version", "cuda", "torch_npu", "problem"),
    [
        (None, "0.2.0", "2.13.0", "13.0", None, None),
        ("9.0.0", "0.2.0", "2.9.0+cpu", None, "2.9.0.post2", None),
        ("9.1.0", "0.2.1", "2.12.0+cpu", None, "2.12.0", None),
        (
            "9.1.0",
            "0.2.1",
            "2.13.0+cpu",
            None,
            "2.12.0",
            r"needs torch 2.12.0, .*torch==2.12.0\+cpu",
        ),
        ("9.1.0", "0.2.1", "2.12.0", "13.0", "2.12.0", "is a CUDA build"),
        ("9.1.0", "0.2.0", "2.12.0+cpu", None, "2.12.0", "goes with PyPTO 0.2.1, not 0.2.0"),
        (
            "9.0.0",
            "0.2.0",
            "2.12.0+cpu",
            None,
            "2.12.0",
            "torch-npu 2.9.0.post2, and 2.12.0 is not",
        ),
        ("9.1.0", "0.2.1", "2.12.0+cpu", None, None, "not installed. Run: make card CANN=9.1"),
        ("9.1.0", "0.2.1", "2.12.0+cpu", None, "2.12.0.post3", None),
        ("9.1.0", "0.2.1", "2.9.0+cpu", None, "2.9.0.post9", None),
        ("9.1.0", "0.2.1", "2.13.0+cpu", None, "2.13.0", None),
        ("9.1.0", "0.2.1", "2.14.0+cpu", None, "2.14.0", None),
        ("9.0.0", "0.2.0", "2.9.0+cpu", None, "2.9.0.post4", None),
        ("9.1.0", "0.2.1", "2.10.0+cpu", None, "2.10.0.post2", "2.10.0.post2 is not listed"),
        ("9.0.0", "0.2.0", "2.9.0+cpu", None, "2.9.0.post6", "2.9.0.post6 is not listed"),
        ("8.5.0", "0.2.0", "2.9.0+cpu", None, "2.9.0", "this is CANN 8.5.0"),
        (None, "0.2.0", "2.9.0+cpu", None, "2.9.0.post2", "ASCEND_HOME_PATH is not set"),
    ],
)
def test_the_pairing(tmp_path, monkeypatch, cann, pypto, torch_version, cuda, torch_npu, problem):
    install(tmp_path, "pypto", pypto)
    install(tmp_path, "torch", torch_version, version=f"cuda: Optional[str] = {cuda!r}")
    if torch_npu:
        install(tmp_path, "torch_npu", torch_npu)
    (tmp_path / "version.cfg").write_text(f"Version={cann}\n")
    with monkeypatch.context() as patch:
        patch.setenv("ASCEND_HOME_PATH", str(tmp_path) if cann else "")
        patch.setattr(sys, "path", [str(tmp_path)])
        for name in ("pypto", "torch"):
            patch.delitem(sys.modules, name)
        found = versions.pairing_problems()
    assert [bool(re.search(problem or "^$", text)) for text in found] == [True] * bool(problem), (
        found
    )


@pytest.mark.parametrize("cann", versions.PAIRINGS)
def test_make_card_installs_the_pairing_and_then_checks_the_card(cann, tmp_path):
    command = ["make", "--dry-run", "card", f"CANN={cann}", f"VENV={tmp_path}"]
    steps = subprocess.check_output(command, cwd=ROOT, env={"PATH": "/usr/bin:/bin"}, text=True)
    torch_npu = versions.PAIRINGS[cann].torch_npu
    assert f" torch=={torch_npu.partition('.post')[0]}+cpu torch-npu=={torch_npu} " in steps
    assert all((need in steps) == (cann == "9.1") for need in ("pybind11>=2.13.6", "Python.h"))
    assert "'.[dev-base]'" in steps  # which leaves out llguidance
    assert steps.endswith("zoo doctor --card\n")


def test_an_untried_pypto_gets_one_line(monkeypatch, caplog):
    this = rf"PyPTO \(9\.9, at {re.escape(str(release.folder()))}\)"
    monkeypatch.setattr(release, "version", lambda: "9.9")
    release.require_usable()
    (warning,) = caplog.messages
    assert re.fullmatch(f"zoo has not been tried with this {this}, only with .*", warning)
    monkeypatch.delattr("pypto.frontend.parser.entry.JitCallableWrapper._execute_kernel")
    with pytest.raises(ZooError, match=rf"\Azoo cannot use this {this}, .*_execute_kernel.*\Z"):
        release.require_usable()


@pytest.mark.slow
def test_a_command_names_the_pypto_that_shadows_pips(tmp_path, monkeypatch):
    install(tmp_path, "pypto", "0.3.0")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    command = [sys.executable, "-m", "zoo_core", "info", "smollm2-135m"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, len(result.stderr.splitlines())) == (2, 1)
    assert f"zoo cannot use this PyPTO (0.3.0, at {tmp_path}/pypto)" in result.stderr


@pytest.mark.parametrize(
    "error",
    [
        r"RuntimeError('Can not find cmake.\nHint: apt install cmake')",
        r"subprocess.CalledProcessError(1, 'cmake', stderr='CMake Error:\n  apt install cmake')",
    ],
)
def test_a_pypto_that_cannot_build_itself_says_what_it_lacks(tmp_path, monkeypatch, error):
    files = {"__init__": f"import subprocess; raise {error}", "_build_online": ""}
    install(tmp_path, "pypto", "0.2.1", **files)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "pypto")
    with pytest.raises(ZooError, match=r"apt install cmake\. .* needs pybind11") as raised:
        import_pypto()
    assert "pip install pypto" not in str(raised.value)


@pytest.mark.parametrize(
    ("later", "own", "mode"),
    [(False, {}, None), (True, {}, 2), (True, {"launch_early_mode": 1}, 1)],
)
def test_no_early_launch_on_a_release_that_has_the_option(monkeypatch, later, own, mode):
    class Jit:
        _runtime_options = own

        def __call__(self):
            self.launched_with = self._runtime_options

    known = {"launch_early_mode": 0} if later else {}
    monkeypatch.setattr("pypto.config.ConfigScope.get_options", lambda *_: known)
    monkeypatch.setattr(kernels, "_card_options", kernels._card_options.__wrapped__)
    kernels.launch_on_card(Kernel(jit := Jit()), [], {})
    assert jit.launched_with.get("launch_early_mode") == mode


def test_a_report_names_no_user_or_host(monkeypatch):
    monkeypatch.setenv("HOME", "/home/Ada King")
    monkeypatch.setattr("getpass.getuser", lambda: "ada")
    monkeypatch.setattr("socket.gethostname", lambda: "rack7.example.org")
    text = (
        "/home/Ada King/zoo/norm.py:3, (/srv/team/output_20260101_1_2_0A000007/log) in "
        "output_20260101_1_2_0A000007 by ADA@rack7 at 10.0.0.7, rack7.example.org. Adapt 1/2."
    )
    assert anonymous(text) == (
        ".../norm.py:3, (.../log) in output by <user>@<host> at <address>, <host>. Adapt 1/2."
    )


class Spoiling(Emu):
    def __init__(self, spoil):
        self.spoil = spoil

    def run(self, call, checks=False):
        super().run(call)
        self.spoil(call.tensors[-1])


@pytest.mark.parametrize(
    ("spoil", "detail"),
    [
        (lambda out: out.mul_(1 + 1e-6), None),
        (lambda out: out[1, 2].add_(1), "1 of 2 rows differ. out[1, 2] is 35, and 34 on emu."),
        (
            lambda out: out[0, 5].fill_(torch.nan),
            "1 of 2 rows differ. out[0, 5] is nan, and 101 on emu.",
        ),
    ],
)
def test_a_card_is_compared_with_emu(spoil, detail):
    finding = examining.compare("lookup", probes.lookup(3, 1), Spoiling(spoil))
    assert (finding.status, finding.detail) == ("differs" if detail else "agrees", detail)


def test_the_hardware_probes_allow_no_difference():
    off_by_one = Spoiling(lambda out: out[0, 0].add_(1))
    for name, call in hardware_probes():
        assert examining.compare(name, call, Emu(), exact=True).status == "agrees"
        assert examining.compare(name, call, off_by_one, exact=True).status == "differs", name


def test_without_a_card_nothing_is_written(zoo, tmp_path, monkeypatch):
    monkeypatch.delenv("ASCEND_HOME_PATH", raising=False)
    monkeypatch.chdir(tmp_path)
    status, _, err = zoo("doctor", "--card")
    assert (status, list(tmp_path.iterdir())) == (2, [])
    assert "needs an Ascend card" in err


@pytest.mark.slow
def test_a_models_ops_are_found():
    names = {name.removeprefix("zoo_core.") for name, _ in first_launches("qwen3-0.6b")}
    assert names >= {"zoo_qwen3.qk_norm_rope", "decode_attention", "linear", "linear with INT8"}


@pytest.mark.slow
def test_the_self_test_goes_on_after_a_fault_and_a_crash(tmp_path, monkeypatch):
    monkeypatch.setattr(examining, "groups", lambda: {"these": probes.going_wrong})
    monkeypatch.syspath_prepend(tmp_path)  # zoo exec replaces the first entry
    monkeypatch.chdir(tmp_path)
    status, out, err = zoo_exec("-m", "zoo_core", "doctor", "--card")
    assert status == 1, err
    assert "On npu-stand-in, kernels that agree with emu: 1. Kernels that differ or fail: 2." in out
    (file,) = tmp_path.iterdir()
    report = json.loads(file.read_text())
    fault, crash, lookup = report["findings"]
    assert (report["platform"], report["complete"]) == ("npu-stand-in", True)
    assert "kernel embedding (.../vocabulary.py:" in fault["detail"]
    assert (crash["name"], crash["detail"]) == ("a crash", "it ended the process, with SIGKILL")
    assert lookup["status"] == "agrees"
    assert str(ROOT) not in file.read_text()


@pytest.mark.slow
def test_steps_are_repeated_on_the_card(tmp_path, monkeypatch):
    monkeypatch.setattr(examining, "groups", lambda: {"these": probes.narrow_repeated_steps})
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    status, out, err = zoo_exec("-m", "zoo_core", "doctor", "--card")
    report = json.loads((tmp_path / "zoo-card-report.json").read_text())
    assert (status, report["version"]) == (1, 1), err
    assert [(f["name"].partition(",")[0], f["status"]) for f in report["findings"]] == [
        ("fused dense stages", "agrees"),
        ("fused MoE stages", "agrees"),
        ("a replayed graph", "agrees"),
        ("a collective on two cards", "agrees"),
        ("a stale graph", "differs"),
        ("a rare race", "differs"),
    ], out
    assert "a rare race differs: 1 of 6 runs differ" in out


def test_the_repeated_steps_are_wide_enough_for_the_compiler_to_split_tiles():
    dense, moe, *_ = (probe.args[1].config for _, probe in repeated_steps())
    assert [c["hidden_size"] for c in (dense, moe)] == [2048, 2048]
    assert (dense.get("num_experts"), moe["num_experts"], moe["num_hidden_layers"]) == (None, 16, 1)
