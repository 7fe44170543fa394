"""The cube's product."""

import torch
from torch import Tensor

from zoo_ascend.emu.memory import KernelFault, fit
from zoo_ascend.emu.opcodes.table import Function, opcode
from zoo_ascend.emu.packing import packed_product
from zoo_ascend.graph.ir import Op

_HAS_ONEDNN = hasattr(torch.ops.mkldnn, "_linear_pointwise")
_LARGE_MATRIX = 2**19
_BAND_ELEMENTS = 2**21  # of weights widened at once: they then stay in the processor's cache
_EXACT_DEPTH = 1024  # so many products of two INT8s add up exactly in FP32
_SCALE_BITS = -(2**13)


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
    by_channel, bits = bool(op.attrs.get("vector_quant_flag")), op.attrs.get("scale_value")
    scale = _scales(torch.tensor(bits["value"])) if bits and bits["value"] else None
    # With split K, each part also gets the zeros that the card adds it to. REDUCE_ACC sums them.
    known_operands = 2 + biased + by_channel + bool(op.attrs.get("gm_acc"))
    if len(op.inputs) > known_operands or op.attrs.get("trans_mode"):
        raise KernelFault("emu does not know scaled_mm, or matmul's trans_mode")
    if (by_channel or scale is not None) != (dtype.is_floating_point and not floating):
        raise KernelFault("emu knows a matmul's scale only from INT8 to a floating-point type")
    multiply, relu = _floats if floating else _integers, op.attrs.get("relu_type")
    transpose_a, transpose_b = op.attrs["trans_a"], op.attrs["trans_b"]

    def run(a: Tensor, b: Tensor, *others: Tensor) -> Tensor:
        a, b = a.mT if transpose_a else a, b if transpose_b else b.mT
        if a.shape[-1] != b.shape[-1]:
            b = fit(b, (*b.shape[:-1], a.shape[-1]))
        product = multiply(a, b)
        if biased:
            product += fit(others[0], (1, product.shape[-1]))
        if relu:
            product.relu_()
        if by_channel:
            product = product * fit(_scales(others[-1]), (1, product.shape[-1]))
        elif scale is not None:
            product = product * scale
        return product if product.dtype is dtype else product.to(dtype)

    return run


def _scales(bits: Tensor) -> Tensor:
    """The low 32 bits are an FP32, of whose mantissa the card uses the top 10 bits."""
    return (bits.view(torch.int64).int() & _SCALE_BITS).view(torch.float32)


@opcode("REDUCE_ACC")
def _sum_of_parts(op: Op) -> Function:
    return lambda first, *rest: sum(rest, first)
