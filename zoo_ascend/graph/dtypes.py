"""PyPTO's data types, by the numbers that its graph files use."""

import pypto
import torch

from zoo_core.errors import ZooError

_NAMES: dict[str, torch.dtype] = {
    **{f"INT{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"UINT{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    "FP16": torch.float16,
    "FP32": torch.float32,
    "BF16": torch.bfloat16,
    "BOOL": torch.bool,
    "DOUBLE": torch.float64,
    "FP8E8M0": torch.float8_e8m0fnu,
    "FP8E5M2": torch.float8_e5m2,
    "FP8E4M3": torch.float8_e4m3fn,
}
# The numbers differ between releases.
_TORCH_DTYPES = {int(getattr(pypto.DataType, f"DT_{name}")): t for name, t in _NAMES.items()}


def torch_dtype(code: int) -> torch.dtype:
    if code not in _TORCH_DTYPES:
        raise ZooError(f"PyPTO's data type {code} has no counterpart in torch")
    return _TORCH_DTYPES[code]


def dtype_code(dtype: torch.dtype) -> int:
    return next(code for code, known in _TORCH_DTYPES.items() if known == dtype)
