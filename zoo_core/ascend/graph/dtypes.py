"""PyPTO's data types, by the numbers that its graph files use."""

import torch

from zoo_core.errors import ZooError

_TORCH_DTYPES = {
    1: torch.int8,
    2: torch.int16,
    3: torch.int32,
    4: torch.int64,
    6: torch.float16,
    7: torch.float32,
    8: torch.bfloat16,
    11: torch.uint8,
    12: torch.uint16,
    13: torch.uint32,
    14: torch.uint64,
    15: torch.bool,
    16: torch.float64,
    17: torch.float8_e5m2,
    18: torch.float8_e4m3fn,
    19: torch.float8_e8m0fnu,
}


def torch_dtype(code: int) -> torch.dtype:
    if code not in _TORCH_DTYPES:
        raise ZooError(f"PyPTO's data type {code} has no counterpart in torch")
    return _TORCH_DTYPES[code]


def dtype_code(dtype: torch.dtype) -> int:
    return next(code for code, known in _TORCH_DTYPES.items() if known == dtype)
