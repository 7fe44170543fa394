"""Which PyPTO this process has, and whether zoo can drive it."""

import ctypes
import logging
import sys
from functools import cache, reduce
from pathlib import Path
from typing import Any

from zoo_core.errors import ZooError, first_line
from zoo_core.host import versions

TRIED = tuple(dict.fromkeys(pairing.pypto for pairing in versions.PAIRINGS.values()))

_WRAPPER = "frontend.parser.entry.JitCallableWrapper"
# Where releases differ, any one of the names between bars will do.
_NEEDED = [
    *(f"{_WRAPPER}.{name}" for name in ("_parse_call_args", "_convert_tensors_with_metadata")),
    *(f"{_WRAPPER}.{name}" for name in ("_execute_kernel", "_make_hashable", "_set_run_mode")),
    f"{_WRAPPER}._setup_verify_data|frontend.parser.entry.setup_verify_data",
    *(f"pypto_impl.{name}" for name in ("DeviceInit", "Reset", "ResetLog", "LogTopFolder", "Dump")),
    *(f"pypto_impl.{name}" for name in ("GetVecTile", "GetCubeTile", "Element", "PrintIf")),
    *(f"pypto_impl.{name}" for name in ("ToFile", "Where", "Matmul", "BatchMatmul")),
    "pypto_impl.SetLocation|pypto_impl.SetSpan",
    "pypto_impl.ClearLocation|pypto_impl.ClearSpan",
    "_controller.Controller.end_function",
    *("_utils.set_source_location", "_utils.clear_source_location", "_utils.source_location"),
    "cost_model._cost_model_run_once_data_from_host",
    *("frontend.parser.diagnostics.Source", "frontend.parser.parser.Parser.source_name"),
]
_NEEDED_OF_A_KERNEL = "_original_func _cached_signature _runtime_options _host_options _parser"


def folder() -> Path:
    return Path(sys.modules["pypto"].__path__[0])


@cache
def version() -> str:
    return versions.pypto_version() or versions.UNKNOWN


def host_machine_symbol(method: str) -> str:
    return f"_ZN3npu8tile_fwk11HostMachine{len(method)}{method}Ev"


def require_usable() -> None:
    """Releases after 0.2.1 kept its number, so the names count for more than the version."""
    pypto = sys.modules["pypto"]
    this, tried = f"PyPTO ({version()}, at {folder()})", " and ".join(TRIED)
    if lacks := _first_missing(pypto):
        raise ZooError(
            f"zoo cannot use this {this}, which has no {lacks}. It is written for {tried}, "
            "the releases for CANN 9.0 to 9.2."
        )
    if version() not in TRIED:
        logging.getLogger("zoo").warning(
            "zoo has not been tried with this %s, only with %s.", this, tried
        )


def _first_missing(pypto: Any) -> str | None:
    for names in _NEEDED:
        if not any(_has(pypto, name) for name in names.split("|")):
            return names.replace("|", " or ")
    try:
        library = ctypes.PyDLL(str(folder() / "lib/libtile_fwk_interface.so"))
    except OSError:
        return "lib/libtile_fwk_interface.so"
    for method in ("GetInstance", "DestroyThread", "ClearStashFuncQueue"):
        if not hasattr(library, host_machine_symbol(method)):
            return f"HostMachine::{method}"
    try:
        annotation = pypto.Tensor([1], pypto.DT_FP32)
        kernel = pypto.frontend.jit(runtime_options={"run_mode": pypto.RunMode.SIM})(lambda: None)
    except Exception as error:  # whatever a later release makes of these
        return f"jit that zoo can call ({first_line(error)})"
    if not (hasattr(annotation, "status_dtype") or hasattr(annotation, "explicit_dtype")):
        return "Tensor.status_dtype or Tensor.explicit_dtype"
    return next((f"jit().{n}" for n in _NEEDED_OF_A_KERNEL.split() if not hasattr(kernel, n)), None)


def _has(pypto: Any, name: str) -> bool:
    return (
        reduce(lambda owner, part: getattr(owner, part, None), name.split("."), pypto) is not None
    )
