"""The cube's product."""

import torch
from torch import Tensor

from zoo_core.graph.ir import Op
from zoo_core.platforms.emu.memory import KernelFault, fit
from zoo_core.platforms.emu.opcodes.table import Function, opcode

_HAS_ONEDNN = hasattr(torch.ops.mkldnn, "_linear_pointwise")
_LARGE_MATRIX = 2**19


@opcode("A_MUL_B")
def _matmul(op: Op) -> Function:
    dtype, biased = op.outputs[0].dtype, bool(op.attrs.get("has_bias"))
    dequantised = dtype.is_floating_point and not op.inputs[0].dtype.is_floating_point
    if dequantised or len(op.inputs) > 2 + biased or op.attrs.get("trans_mode"):
        raise KernelFault("emu does not know matmul's scales or its trans_mode")
    # The cube accumulates in FP32 or INT32. FP64 holds every INT32 exactly.
    wide = torch.float32 if op.inputs[0].dtype.is_floating_point else torch.float64
    transpose_a, transpose_b = op.attrs["trans_a"], op.attrs["trans_b"]
    # oneDNN's FP32 product is up to twice as fast as torch's default, once its set-up is repaid.
    form = (wide, len(op.inputs[0].shape), transpose_a, transpose_b)
    projection = _HAS_ONEDNN and form == (torch.float32, 2, False, True)

    def multiply(a: Tensor, b: Tensor) -> Tensor:
        a, b = a.to(wide), b.to(wide)
        if projection and b.numel() >= _LARGE_MATRIX and len(a) and a.shape[1] == b.shape[1]:
            product: Tensor = torch.ops.mkldnn._linear_pointwise(a, b, None, "none", [], "")
            return product
        a, b = a.mT if transpose_a else a, b.mT if transpose_b else b
        if a.shape[-1] != b.shape[-2]:
            b = fit(b, (*b.shape[:-2], a.shape[-1], b.shape[-1]))
        return a @ b

    def run(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
        product = multiply(a, b)
        if bias is not None:
            product += fit(bias, (1, product.shape[-1]))
        return (product.relu_() if op.attrs.get("relu_type") else product).to(dtype)

    return run
