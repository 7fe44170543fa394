"""Which of PyPTO's releases brought each public name. Two have one number, so CANN's is used."""

import pypto
from pypto import pypto_impl

INSTALLED = "9.2" if hasattr(pypto, "pil") else "9.1" if hasattr(pypto_impl, "SetSpan") else "9.0"
"""The release of CANN that this process's PyPTO goes with."""
OLD_JIT = "8.5"
"""The last release in which `pypto.jit` took `pypto.from_torch` tensors."""

_NAMES = {
    "9.1": """
        acos acosh argmax argmin asin asinh atan atan2 atanh atomic_add axpy_ cosh cumprod
        deinterleave dequantize erf erfc floor_div interleave normal online_softmax
        online_softmax_update permute quant_mx quantize sinh tan tanh uniform uniform_impl
        AtomicRMWMode DequantScaleRoundingMode PrecisionType TopKAlgo ROUND_DOWN ROUND_UP
        DT_FP4_E1M2 DT_FP4_E2M1 error index_add_ub index_add__ub is_empty
    """,
    "9.2": "copy isnan jit pack pil unpack",
}
_OPTIONS = {
    "9.1": """
        auto_mix_partition ooo_sched_mode sg_set_ooo_scope sg_set_tunevf_mode
        device_sched_parallelism launch_early_mode launch_sched_aicpu_num
        enable_pmu_trace soc_version vf_options
    """,
    "9.2": "dump_pass_graph max_workspace_kb",
}


def _later(table: dict[str, str]) -> dict[str, str]:
    return {name: cann for cann, names in table.items() if lacks(cann) for name in names.split()}


def lacks(cann: str) -> bool:
    """Whether the installed PyPTO is older than that release's."""
    return cann > INSTALLED


def named(cann: str) -> str:
    return f"CANN {cann} (PyPTO {'0.1' if cann == OLD_JIT else '0.2.1'})"


LATER_NAMES = _later(_NAMES)
"""The functions, methods and types that the installed PyPTO lacks, each with its first release."""
LATER_OPTIONS = _later(_OPTIONS)
"""Likewise for options. Each steers the compiler or the scheduler, and changes no result."""
