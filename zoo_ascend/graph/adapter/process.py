"""The state that PyPTO keeps for the whole process, and the files that it ships."""

import csv
import ctypes
from collections.abc import Sequence
from pathlib import Path

import pypto
from pypto import _controller, _utils, pypto_impl
from pypto.cost_model import _cost_model_run_once_data_from_host, _pto_to_tensor_data

from zoo_ascend.graph.adapter import release

LIBRARIES = release.folder() / "lib"
SINCE_0_2_1 = hasattr(pypto_impl, "SetSpan")  # the release may not say its version
# 0.2.0's docs allow 1,024, but its MixTaskData has room for 128.
MOST_BODIES_IN_A_STITCH = 1024 if SINCE_0_2_1 else 128
STITCH_LOG_SOURCE = Path(__file__).with_name("stitch_log.cpp")
# PyDLL keeps the GIL during a call, so no other thread can enter PyPTO meanwhile.
_INTERFACE = ctypes.PyDLL(str(LIBRARIES / "libtile_fwk_interface.so"))


def start_device() -> None:
    pypto_impl.DeviceInit()


def forget_program() -> None:
    pypto_impl.Reset()


def new_output_folder() -> None:
    """PyPTO keeps the folder of its first compile, whatever TILE_FWK_OUTPUT_DIR says later."""
    pypto_impl.ResetLog("")


def output_folder() -> Path:
    return Path(pypto_impl.LogTopFolder())


def text_dump() -> str:
    return str(pypto_impl.Dump())


def enter_line(file: str, line: int) -> None:
    _utils.set_source_location(filename=file, lineno=line)


def leave_line() -> None:
    _utils.clear_source_location()


def abandon_trace() -> None:
    """PyPTO skips this after an error."""
    _controller.Controller.end_function()
    _utils._source_location_depth = 0


def stop_compile_threads() -> None:
    """PyPTO starts new ones when it must."""
    _host_machine("DestroyThread")


def abandon_compile() -> None:
    _host_machine("ClearStashFuncQueue")
    abandon_trace()


def _host_machine(method: str) -> None:
    """Call a method of PyPTO's compile queue, which has no Python binding, by its C++ name."""
    instance = _INTERFACE[release.host_machine_symbol("GetInstance")]
    instance.restype = ctypes.c_void_p
    call = _INTERFACE[release.host_machine_symbol(method)]
    call.restype = None
    call(ctypes.c_void_p(instance()))


def run_control_flow(tensors: Sequence[pypto.Tensor], then_simulate: bool) -> None:
    """It lists its tasks in dyn_topo.txt. PyPTO's own slow simulation follows in SIM mode."""
    if not then_simulate:
        pypto.set_global_config("platform.enable_dyn_cost_model", False)
    # The host's run gives locals of a dynamic shape no memory, unless their size was asked for.
    operator = pypto_impl.OperatorBegin()
    pypto_impl.OperatorEnd(operator)
    pypto_impl.GetWorkSpaceSize(operator, _pto_to_tensor_data(tensors), [])
    # Since 0.2.1 only SIM mode runs it.
    mode = pypto.RunMode.SIM if then_simulate or SINCE_0_2_1 else pypto.RunMode.NPU
    pypto.set_options(runtime_options={"run_mode": int(mode)})
    _cost_model_run_once_data_from_host(tensors, [])


def log_stitches(sink: Path, file: Path, *, end_early: bool) -> None:
    """Send the runtime's log to `file`, through the library that `STITCH_LOG_SOURCE` builds."""
    library = ctypes.CDLL(str(sink))
    library.open_log(bytes(file), MOST_BODIES_IN_A_STITCH, end_early)
    utilities = ctypes.CDLL(str(LIBRARIES / "libtile_fwk_utils.so"))
    instance = utilities["_ZN3npu8tile_fwk11LogFuncInfo8InstanceEv"]
    instance.restype = ctypes.POINTER(ctypes.c_void_p)
    hooks = instance()  # LogFuncInfo's checkLevel, record and pyptoRecord
    for slot, function in enumerate((library.is_enabled, library.record, library.record)):
        hooks[slot] = ctypes.cast(function, ctypes.c_void_p).value


def pass_verdicts(folder: Path) -> tuple[list[tuple[str, bool]], list[str]]:
    """Each comparison's pass and whether it held, and the errors of checks that left no row."""
    if (table := folder / "verify_result_brief.csv").exists():
        name, verdict = "passName", "verifyResult"
        log = (folder / "verify_exception.log").read_text(errors="replace").splitlines()
    else:  # in 0.2.1, a check that raises has a row too
        table, log = folder / "verify_graph_result_brief.csv", []
        name, verdict = "B>PHASE_NAME", "AB>RESULT"
    with table.open() as file:
        rows = [(row[name], row[verdict] == "PASS") for row in csv.DictReader(file)]
    errors = [line for line in log if line.strip() and " Verify " not in line]
    return [row for row in rows if row[0].startswith("Pass")], errors


def calculator_sources() -> tuple[list[Path], list[Path]]:
    """The C++ files of the interpreter's calculator, and the folders of their headers."""
    if (old := LIBRARIES / "calculator").exists():
        return sorted(old.glob("src/*.cpp")), [old / "include"]
    new = LIBRARIES / "framework"
    return sorted(new.glob("src/calculator/**/*.cpp")), [new / "include", new / "3rd/include"]
