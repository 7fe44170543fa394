"""PyPTO's own interpreter: the independent check on `emu`."""

import ctypes
from collections import Counter
from pathlib import Path

import pypto
import torch

from zoo_ascend.calculator import calculator_library
from zoo_ascend.graph.adapter import process
from zoo_ascend.graph.call import Call
from zoo_ascend.graph.child import flush_c_streams, run_in_child
from zoo_ascend.graph.recording import record, trace
from zoo_ascend.platform import Platform
from zoo_core.errors import ZooError


class Sim(Platform):
    name = "sim"

    def run(self, call: Call, checks: bool = False) -> None:
        written = trace(call).written_arguments()
        library = calculator_library()

        def interpret(_: Path) -> dict[int, bytes]:
            folder = _verify(call, library, written, lower=False)
            return {index: _dumped_argument(folder, index) for index in written}

        doing = f"interpreting kernel {call.signature.name}"
        for index, data in run_in_child(interpret, doing).items():
            tensor = call.tensors[index].detach()
            if tensor.numel():
                result = torch.frombuffer(bytearray(data), dtype=tensor.dtype)
                tensor.copy_(result.view(tensor.shape))


def check_passes(call: Call) -> int:
    """Have PyPTO compare the kernel's values after each lowering pass with those before any.

    Returns how many comparisons passed, and raises unless all did. Writes no argument.
    """
    written = trace(call).written_arguments()
    library = calculator_library()

    def lower(_: Path) -> int:
        rows, errors = process.pass_verdicts(_verify(call, library, written, lower=True))
        problems = Counter(f"{name} changed its values" for name, held in rows if not held)
        problems.update(errors)
        if problems or not rows:
            reason = "; ".join(list(problems)[:3]) or "nothing was compared"
            raise ZooError(f"kernel {call.signature.name} fails PyPTO's checks: {reason}")
        return len(rows)

    return run_in_child(lower, f"checking the passes of kernel {call.signature.name}")


def _verify(call: Call, library: Path, written: list[int], *, lower: bool) -> Path:
    ctypes.CDLL(str(library), mode=ctypes.RTLD_GLOBAL)
    # The interpreter dumps only arguments that have a golden; its verdict on them is not used.
    goldens = [tensor if index in written else None for index, tensor in enumerate(call.tensors)]

    def prepare(tensors: list[pypto.Tensor]) -> None:
        only_these_passes: list[str] | None = None if lower else []
        pypto.set_verify_options(enable_pass_verify=True, pass_verify_pass_filter=only_these_passes)
        pypto.set_verify_golden_data(tensors, goldens)

    output = record(call, "passes" if lower else "graph", prepare)
    flush_c_streams()
    return max(output.glob("verify*"))


def _dumped_argument(folder: Path, index: int) -> bytes:
    dumps = folder.glob(f"tensor_graph/tensor_graph~{index}~[0-9]*.data")
    return max(dumps).read_bytes()
