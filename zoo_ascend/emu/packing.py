"""Multiply by BF16 weights at the speed of memory, still accumulating in FP32.

torch's own BF16 product rounds its result, and widening the weights for each launch costs several
times the product. FBGEMM multiplies FP16 weights into FP32, and BF16 values times a power of two
fit FP16 exactly. Packing for it is slow, so it is only for weights that stay loaded.
"""

import math
import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from zoo_core.host.resources import available_memory

Product = Callable[[Tensor], Tensor]

_SUPPORTED = "fbgemm" in torch.backends.quantized.supported_engines
_FP16_TOP_EXPONENT = 15
_SPARE_BYTES = 2 * 2**30
_PACKING_BYTES = 14  # an element, with its temporaries

# By the address of a tensor's storage: each block of it that has been multiplied by.
_constants: dict[int, dict[object, Product | None]] = {}


def keep_constant(weights: Tensor) -> None:
    """Promise that nothing will write to these, so that a packed copy cannot go stale."""
    address = weights.untyped_storage().data_ptr()
    if _SUPPORTED and weights.dtype == torch.bfloat16 and address not in _constants:
        _constants[address] = {}
        weakref.finalize(weights, _constants.pop, address)


def packed_product(weights: Tensor) -> Product | None:
    """x -> x @ weights.T in FP32, if the weights are constant and can be packed exactly."""
    offset = int(weights.storage_offset())
    blocks = _constants.get(weights.data_ptr() - offset * torch.bfloat16.itemsize)
    if blocks is None or weights.dtype is not torch.bfloat16:
        return None
    key = offset, weights.shape, weights.stride()
    if key not in blocks:
        fits = _PACKING_BYTES * weights.numel() + _SPARE_BYTES < available_memory()
        blocks[key] = _pack(weights) if fits else None
    return blocks[key]


def _pack(weights: Tensor) -> Product | None:
    peak = float(weights.abs().max())
    if not 2**-40 < peak < 2**40:
        return None
    scale = 2.0 ** (_FP16_TOP_EXPONENT - math.frexp(peak)[1])
    scaled = weights.float().mul_(scale)
    if not torch.equal(scaled.half().bfloat16(), scaled.bfloat16()):
        return None
    packed = torch.ops.quantized.linear_prepack_fp16(scaled, None)
    multiply, unscale = torch.ops.quantized.linear_dynamic_fp16.default.op, torch.tensor(1 / scale)
    return lambda x: multiply(x, packed).mul_(unscale)
