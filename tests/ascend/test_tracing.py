"""A trace is always that of the code that was asked for, and knows its source lines."""

import importlib.util
from types import SimpleNamespace

import pytest
import torch

import zoo_core
from zoo_ascend.graph import recording
from zoo_ascend.graph.adapter.history import lacks
from zoo_ascend.graph.call import Call
from zoo_ascend.graph.child import run_in_child
from zoo_ascend.graph.ir import Loop, walk
from zoo_ascend.graph.recording import trace, trace_ahead
from zoo_core import ZooError

# isort: split
import pypto

F32 = pypto.DT_FP32
FILE = """\
import pypto

@pypto.frontend.function
def inlined(x: pypto.Tensor([8, 32], pypto.DT_FP32), out: pypto.Tensor([8, 32], pypto.DT_FP32)):
    out[:] = x + 0.0

def helper(x):
    return x * 1.0

def make():
    @pypto.frontend.jit()
    def kernel(x: pypto.Tensor([8, 32], pypto.DT_FP32), out: pypto.Tensor([8, 32], pypto.DT_FP32)):
        pypto.set_vec_tile_shapes(8, 32)
        inlined(helper(x) * 2.0, out)
    return kernel
"""


def load(path, text):
    path.write_text(text)
    module = importlib.util.module_from_spec(importlib.util.spec_from_file_location("k", path))
    exec(compile(text, path, "exec"), vars(module))
    return module


def factor_of(kernel, *options):
    out = torch.zeros(8, 32)
    zoo_core.launch(kernel, torch.ones(8, 32), out, *options, platform="emu")
    return out.unique().item()


def scaled_by(factor):
    @pypto.frontend.jit()
    def kernel(x: pypto.Tensor([8, 32], F32), out: pypto.Tensor([8, 32], F32), option=None):
        pypto.set_vec_tile_shapes(8, 32)
        out[:] = x * factor.of(option)

    return kernel


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("* 2.0", "* 3.0"),
        ("+ 0.0", "+ 4.0"),
        ("def kernel(x: pypto.Tensor([8, 32]", "def kernel(x: pypto.Tensor([8,  1]"),
        ("import pypto\n", "import pypto\n\n\n\n\n\n\n\n"),
        ("return kernel", "return kernel("),
    ],
)
def test_a_file_saved_during_a_run_is_never_traced(tmp_path, old, new):
    module = load(path := tmp_path / "k.py", FILE)
    path.write_text(FILE.replace(old, new))
    if "Tensor" in old and not lacks("9.1"):  # which takes only the names from the annotations
        assert factor_of(module.make()) == 2
        return
    with pytest.raises(ZooError, match=rf"^{path} has changed since \w+ was loaded"):
        factor_of(module.make())
    path.write_text(FILE + "# put back, with a comment\n")
    assert factor_of(module.make()) == 2


def test_a_file_that_is_loaded_again_gives_its_new_values(tmp_path):
    texts = [FILE, FILE.replace("* 2.0", "* 3.0"), FILE.replace("* 1.0", "* 5.0"), FILE]
    assert [factor_of(load(tmp_path / "k.py", text).make()) for text in texts] == [2, 3, 10, 2]


def test_kernels_made_in_one_loop_keep_their_own_values():
    kernels = []
    for factor in (2.0, 5.0):

        @pypto.frontend.jit()
        def kernel(x: pypto.Tensor([8, 32], F32), out: pypto.Tensor([8, 32], F32)):
            pypto.set_vec_tile_shapes(8, 32)
            out[:] = x * factor  # noqa: B023

        kernels.append(kernel)
    assert [factor_of(kernel) for kernel in kernels] == [2, 5]


def test_an_edit_behind_an_attribute_or_a_decorator_is_seen(tmp_path):
    wrap = load(tmp_path / "wrap.py", "def wrap(f):\n    return lambda *a: f(*a)\n").wrap
    for value in (2.0, 7.0):
        text = f"def f(): pass\nf.gain = {value}\nclass C:\n    def of(self, _): return f.gain"
        module = load(tmp_path / "values.py", text)
        module.C.of = wrap(module.C.of)
        assert factor_of(scaled_by(module.C())) == value


def test_an_option_is_known_by_its_value():
    class Settings:
        gain = 1.0

    kernel, settings = scaled_by(SimpleNamespace(of=lambda option: option.gain)), Settings()
    for settings.gain in (2.0, 3.0):
        assert factor_of(kernel, settings) == settings.gain


def test_a_script_that_asked_for_verification_still_traces():
    def script(_):
        pypto.set_verify_options(enable_pass_verify=True)
        return factor_of(scaled_by(SimpleNamespace(of=lambda _: 4.0)))

    assert run_in_child(script, "running a script") == 4


def test_tracing_ahead_forks_once_and_leaves_a_failure_to_be_reported(monkeypatch):
    kernel, tensors = scaled_by(SimpleNamespace(of=lambda option: 6 / option)), torch.ones(2, 8, 32)
    monkeypatch.setattr(recording, "usable_cores", lambda: 1)
    trace_ahead(Call.bind(kernel, *tensors, option) for option in (1, 2, 3, 0))
    with pytest.raises(ZooError, match="division by zero"):
        factor_of(kernel, 0)
    monkeypatch.setattr(recording, "run_in_child", None)
    assert [factor_of(kernel, option) for option in (1, 2, 3)] == [6, 3, 2]


def columns(x, row, out):
    for column in pypto.loop(0, 32, 16):  # second
        pypto.set_vec_tile_shapes(8, 16)
        out[row:, column:] = pypto.view(x, [8, 16], [row, column]) * 2.0


def test_loops_and_ops_have_the_kernels_own_lines():
    @pypto.frontend.jit()
    def kernel(x: pypto.Tensor([16, 32], F32), out: pypto.Tensor([16, 32], F32)):
        for row in pypto.loop(0, 16, 8):  # first
            columns(x, row, out)
        for row, _ in pypto.loop_unroll(0, 16, 8):  # third
            pypto.set_vec_tile_shapes(8, 32)
            tile = pypto.view(x, [8, 32], [row, 0])
            tile += 1.0  # sum
            out[row:, 0:] = pypto.sigmoid(tile)

    def comment_at(location):
        file, line = location.rsplit(":", 1)
        assert file == __file__
        with open(file) as source:
            return source.readlines()[int(line) - 1].partition("# ")[2].strip()

    graph = trace(Call.bind(kernel, *torch.ones(2, 16, 32)))
    loops = [comment_at(node.location) for node in walk(graph.nodes) if isinstance(node, Loop)]
    assert list(filter(None, loops)) == ["first", "second", "third"]
    ops = {(op.opcode, comment_at(op.location)) for body in graph.bodies() for op in body.ops}
    assert ("ADDS", "sum") in ops
