"""PyPTO's full compile of a kernel: every pass, and the program that schedules its tasks.

The cores' own binaries need CANN, so they are built only on `npu`.
"""

import shutil
from pathlib import Path

import pypto

from zoo_core.ascend.calculator import find_compiler
from zoo_core.ascend.graph.call import Call
from zoo_core.ascend.graph.child import run_in_child
from zoo_core.ascend.graph.recording import record, trace
from zoo_core.ascend.graph.rules import enforce_rules
from zoo_core.errors import ZooError


def compile_fully(call: Call, dump_to: Path | None = None) -> None:
    """With `dump_to`, keep the graph before and after each pass."""
    find_compiler("compiling a kernel")
    enforce_rules(trace(call))

    def prepare(_: object) -> None:
        if dump_to:
            pypto.set_pass_default_config(pypto.PassConfigKey.KEY_DUMP_GRAPH, True)

    def compile_kernel(_: Path) -> None:
        output = record(call, "program", prepare)
        if not any(output.glob("kernel_aicpu/*")):
            raise ZooError(f"PyPTO generated no program for kernel {call.signature.name}")
        if dump_to:
            shutil.copytree(output, dump_to)

    run_in_child(compile_kernel, f"compiling kernel {call.signature.name}")
