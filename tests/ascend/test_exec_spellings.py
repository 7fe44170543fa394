"""`zoo exec` runs kernels as they are written for other releases of PyPTO, or says why not."""

import json
import re
import textwrap
from pathlib import Path

import pytest
from support import stand_in

from zoo_ascend.graph.adapter import history

SCRIPT = """\
import pypto, torch, torch_npu
from pypto import DT_FP32, DYNAMIC, Tensor

{decorator}
def kernel(x: Tensor([DYNAMIC, 32], DT_FP32), out: Tensor([DYNAMIC, 32], DT_FP32)){returns}:
    for row in pypto.loop(0, x.shape[0], 8):
        pypto.set_vec_tile_shapes(8, 32)
        tile = pypto.view(x, [8, 32], [row, 0])
        {line}
        out[row:, 0:] = y
    {end}

x = torch.rand(20, 32, device="npu")
out = torch.empty_like(x)
kernel(x, out)
kernel(x, out)
torch.testing.assert_close(out, x.sqrt())
"""
PLAIN = {"decorator": "@pypto.frontend.jit()", "returns": "", "line": "y = tile.sqrt()", "end": ""}


def jit(options):
    return {"decorator": f"@pypto.frontend.jit({options})"}


SPELLINGS = {
    "DEFAULT": ("9.1", jit('pass_options={"vec_nbuffer_setting": {"DEFAULT": 8, "func8_0": 1}}')),
    "side": ("9.1", jit('pass_options={"cube_l1_reuse_setting": {"DEFAULT": (2, "left")}}')),
    "ooo_sched_mode": ("9.1", jit('pass_options={"ooo_sched_mode": "HLF"}')),
    "launch_early_mode": ("9.1", jit('runtime_options={"launch_early_mode": 2}')),
    "sg_set_scope": (
        "9.1",
        {"line": "pypto.set_pass_options(sg_set_scope=(1, False, False)); y = tile.sqrt()"},
    ),
    "precision_type": ("9.1", {"line": "y = tile.sqrt(pypto.PrecisionType.HIGH_PRECISION)"}),
    "input_tensor": ("9.1", {"line": "y = pypto.mul(input_tensor=tile.sqrt(), other=1.0)"}),
    "max_workspace_kb": ("9.2", jit('runtime_options={"max_workspace_kb": 4096}')),
    "new_ir": ("9.2", jit("new_ir=False")),
    "pypto.jit": ("9.2", {"decorator": "@pypto.jit"}),
    "-> None": ("9.2", {"returns": " -> None"}),
    "return": ("9.2", {"end": "return"}),
    "min": (
        "9.1",
        {
            "line": "n = min(x.shape[0] - row, 8); "
            "y = pypto.view(x, [8, 32], [row, 0], valid_shape=[n, 32]).sqrt()"
        },
    ),
}


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run(script, *options):
        Path("script.py").write_text(textwrap.dedent(script))
        status, _, err = stand_in.zoo_exec(*options, "--report", "report.json", "script.py")
        return status, err, json.loads(Path("report.json").read_text())

    monkeypatch.chdir(tmp_path)
    return run


def findings_of(kernel):
    return [finding for finding in kernel["findings"] if "new_ir" not in finding["remedy"]]


@pytest.mark.parametrize("options", ["", "new_ir=False"])
def test_a_kernel_on_the_new_front_end_runs_and_is_told_how_to_opt_out(run, options):
    status, err, report = run(SCRIPT.format(**PLAIN | jit(options)), "--checks")
    is_on_it = not (options or history.lacks("9.2"))
    assert (status, str(report).count("Pass new_ir=False")) == (0, is_on_it), err


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_later_spelling_runs_and_its_release_is_named_once(run, name):
    cann, parts = SPELLINGS[name]
    status, err, report = run(SCRIPT.format(**PLAIN | parts))
    assert status == 0, err
    needed = [need["cann"] for need in report["needs"] if name in need["spelling"]]
    assert needed == [cann] * history.lacks(cann)
    assert err.count(f"On a card, this script needs CANN {cann}") == history.lacks(cann)


def test_later_spellings_compile_and_keep_their_meaning(run):
    options = jit('pass_options={"vec_nbuffer_setting": {"DEFAULT": 4}}')
    line = (
        'y = tile.sqrt(); assert [*pypto.get_pass_options()["vec_nbuffer_setting"].values()] == [4]'
    )
    script = SCRIPT.format(**PLAIN | options | {"line": line, "returns": " -> None"})
    status, err, report = run(script, "--checks")
    assert (status, report["kernels"][0]["races"]) == (0, []), err


@pytest.mark.parametrize(
    ("name", "cann", "line"),
    [
        ("tanh", "9.1", "y = pypto.tanh(tile)"),
        ("argmax", "9.1", "y = tile.argmax(-1)"),
        ("isnan", "9.2", "y = pypto.isnan(tile)"),
    ],
)
def test_an_op_of_a_later_release_gets_one_line_that_names_it(run, name, cann, line):
    if not history.lacks(cann):
        pytest.skip("this PyPTO has it")
    status, err, report = run(SCRIPT.format(**PLAIN | {"line": line}))
    assert status == 1
    said = report["error"]["message"]
    assert said in err
    assert re.fullmatch(rf".*script.py:9: .* has no `{name}`. It came with CANN {cann} .*", said)


@pytest.mark.skipif(not history.lacks("9.2"), reason="this PyPTO has it")
def test_importing_an_op_of_a_later_release_names_it(run):
    status, err, report = run("from pypto import unpack")
    assert status == 1
    assert "has no `unpack`. It came with CANN 9.2" in err
    assert report["error"]["source"].endswith("script.py:1")


OLD_JIT = """\
import pypto, torch, torch_npu

@pypto.jit(pass_options={"vec_nbuffer_mode": 2}, runtime_options={"triple_stream_sched": True})
def project(x, weight, out, scale):
    pypto.experimental.set_operation_config(combine_axis=True)
    for row in pypto.loop(0, x.shape[0], 16):
        pypto.set_cube_tile_shapes([16, 16], [16, 32], [32, 32], enable_multi_data_load=True)
        pypto.set_vec_tile_shapes(16, 32)
        tile = pypto.view(x, [16, 32], [row, 0])
        out[row:, 0:] = pypto.matmul(tile, weight, pypto.DT_FP32) * scale

weight = torch.randn(32, 32, device="npu")
for rows, scale in [(32, 2.0), (48, 2.0), (32, 3.0)]:
    x, out = torch.randn(rows, 32, device="npu"), torch.empty(rows, 32, device="npu")
    x_, out_ = (pypto.from_torch(t, dynamic_axis=[0]) for t in (x, out))
    project(x_, pypto.from_torch(weight), out_, scale)
    torch.testing.assert_close(out, x @ weight * scale)
"""


def test_the_jit_of_pypto_0_1_runs_and_is_checked(run):
    status, err, report = run(OLD_JIT, "--checks")
    assert status == 0, err
    assert "needs CANN 8.5 (PyPTO 0.1)." in err
    ((name, launches, races),) = ((k["name"], k["launches"], k["races"]) for k in report["kernels"])
    assert (name, launches, races) == ("project", 3, [])


MASKS = """\
import pypto, torch, torch_npu
from pypto import DT_BOOL, DT_UINT8, Tensor

@pypto.frontend.jit
def either(a: Tensor([], DT_UINT8), b: Tensor([], DT_UINT8), out: Tensor([], DT_UINT8)):
    pypto.set_vec_tile_shapes(8, 32)
    out.move(pypto.bitwise_or(a, b))

@pypto.frontend.jit
def negated(a: Tensor([], DT_BOOL), out: Tensor([], DT_BOOL)):
    pypto.set_vec_tile_shapes(8, 32)
    out.move(pypto.logical_not(a))

a, b = torch.randint(0, 4, (2, 8, 32), dtype=torch.uint8).npu()
out = torch.empty_like(a)
either(a, b, out)
assert torch.equal(out, a | b)
negated(a, out)
assert torch.equal(out, (a == 0).byte())
negated(a.half(), out)
"""


def test_bytes_are_taken_for_what_a_card_takes_them(run):
    _, err, report = run(MASKS, "--checks")
    assert report["error"]["message"].endswith("must be torch.bool, not torch.float16"), err
    either, negated = report["kernels"]
    assert (either["launches"], findings_of(either), negated["launches"]) == (1, [], 1)
    assert "argument a is torch.uint8, so its bytes are read as torch.bool" in str(negated)


@pytest.mark.parametrize(
    ("filling", "status"), [(".fill_(torch.nan)", 0), (".fill_(-torch.inf)", 0), ("", 1)]
)
def test_nan_in_a_result_is_a_fault_unless_the_scripts_own_data_brings_it(run, filling, status):
    script = SCRIPT.format(**PLAIN).replace("x.sqrt())", "x.sqrt(), equal_nan=True)")
    script = script.replace('rand(20, 32, device="npu")', f'empty(20, 32, device="npu"){filling}')
    found, err, _ = run(script, "--checks")
    assert found == status, err
    assert ("memory of argument x that was never written" in err) == bool(status)


SLIPS = {
    "y = torch.sqrt(tile)": ("must be Tensor", "tile is [8, 32] FP32", "Write pypto.sqrt."),
    "y = torch.nn.functional.silu(tile)": ("must be Tensor", "PyPTO has no silu"),
    "y = tile / pypto.sum(tile, -1)": ("[8, 32] FP32 and [8] FP32", "keepdim=True"),
    "y = [0 for _ in range(x.shape[0])]": ("x is [dynamic, 32]", "pypto.loop, not range"),
    "y = tile + pypto.cast(tile, pypto.DT_FP16)": ("FP32 and [8, 32] FP16", "Use pypto.cast"),
    "y = pypto.sum(tile, axis=-1)": ("'axis'", "takes input, dim, keepdim"),
    "y = pypto.rsqr(tile)": ("Did you mean pypto.rsqrt?",),
    "y = tile.float()": ("Write pypto.cast",),
    "y = pypto.matmul(tile, tile, DT_FP32, b_trans=True)": ("pypto.set_cube_tile_shapes",),
    "y = [tile * 2.0 for _ in range(2)][0]": ("'tile' is not defined", "from a comprehension"),
}


@pytest.mark.parametrize("line", SLIPS)
def test_a_slip_gets_its_line_shapes_and_remedy(run, line):
    status, err, report = run(SCRIPT.format(**PLAIN | {"line": line}))
    assert status == 1
    assert all(words in err for words in SLIPS[line]), err
    ((finding,),) = map(findings_of, report["kernels"])
    assert finding["source"].endswith("script.py:9")
    assert SLIPS[line][-1] in finding["remedy"]


def test_annotations_that_are_text_are_named(run):
    status, err, _ = run("from __future__ import annotations\n" + SCRIPT.format(**PLAIN))
    assert status == 1
    assert "remove `from __future__ import annotations`" in err


def test_one_annotation_for_two_parameters_is_named(run):
    script = SCRIPT.format(**PLAIN).replace("Tensor([DYNAMIC, 32], DT_FP32)", "ROWS")
    status, err, _ = run(script.replace("\n\n@", "\nROWS = Tensor([DYNAMIC, 32], DT_FP32)\n@"))
    assert status == 1
    assert "one annotation object for both x and out" in err
    assert "Write a pypto.Tensor(...) for each" in err
