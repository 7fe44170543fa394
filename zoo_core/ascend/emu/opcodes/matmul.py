"""The cube's product."""

import torch
from torch import Tensor

from zoo_core.ascend.emu.memory import KernelFault, fit
from zoo_core.ascend.emu.opcodes.table import Function, opcode
from zoo_core.ascend.emu.packing import packed_product
from zoo_core.ascend.graph.ir import Op

_HAS_ONEDNN = hasattr(torch.ops.mkldnn, "_linear_pointwise")
_LARGE_MATRIX = 2**19
_BAND_ELEMENTS = 2**21  # of weights widened at once: they then stay in the processor's cache
_EXACT_DEPTH = 1024  # so many products of two INT8s add up exactly in FP32


def _floats(x: Tensor, weights: Tensor) -> Tensor:
    """x @ weights.T in FP32."""
    x, ranks = x.float(), (x.dim(), weights.dim())
    if ranks == (3, 3) and x.shape[0] == weights.shape[0]:
        return torch.bmm(x, weights.float().mT)  # `@` takes as long to decide on it
    matrices = ranks == (2, 2) and x.numel() and weights.numel()
    if matrices and (packed := packed_product(weights)):
        return packed(x)
    if not (matrices and _HAS_ONEDNN and weights.numel() >= _LARGE_MATRIX):
        return x @ weights.float().mT
    # oneDNN's FP32 product is up to twice as fast as torch's default, once its set-up is repaid.
    linear = torch.ops.mkldnn._linear_pointwise
    bands = torch.split(weights, max(256, _BAND_ELEMENTS // weights.shape[1]))
    products = [linear(x, band.float(), None, "none", [], "") for band in bands]
    return torch.cat(products, 1) if len(products) > 1 else products[0]


def _integers(a: Tensor, b: Tensor) -> Tensor:
    """a @ b.T exactly, as the cube's INT32 accumulator gives it."""
    pairs = zip(torch.split(a, _EXACT_DEPTH, -1), torch.split(b, _EXACT_DEPTH, -1), strict=True)
    first, *rest = (_floats(*pair).int() for pair in pairs)
    return sum(rest, first)


@opcode("A_MUL_B")
def _matmul(op: Op) -> Function:
    dtype, biased = op.outputs[0].dtype, bool(op.attrs.get("has_bias"))
    floating = op.inputs[0].dtype.is_floating_point
    dequantised = dtype.is_floating_point and not floating
    if dequantised or len(op.inputs) > 2 + biased or op.attrs.get("trans_mode"):
        raise KernelFault("emu does not know matmul's scales or its trans_mode")
    multiply, relu = _floats if floating else _integers, op.attrs.get("relu_type")
    transpose_a, transpose_b = op.attrs["trans_a"], op.attrs["trans_b"]

    def run(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
        a, b = a.mT if transpose_a else a, b if transpose_b else b.mT
        if a.shape[-1] != b.shape[-1]:
            b = fit(b, (*b.shape[:-1], a.shape[-1]))
        product = multiply(a, b)
        if bias is not None:
            product += fit(bias, (1, product.shape[-1]))
        if relu:
            product.relu_()
        return product if product.dtype is dtype else product.to(dtype)

    return run
