"""Find where a NaN came from. Padding and unwritten memory are NaN, so this finds their reader."""

from collections.abc import Mapping

import torch
from torch import Tensor

from zoo_ascend.emu.memory import KernelFault
from zoo_ascend.graph.ir import Body, Graph, Op, Value
from zoo_core.errors import Finding

# These turn a NaN into an ordinary value, which would hide that padding was used.
_LAUNDERING = {"CMP", "CMPS", "TOPK", "SORTUB", "ROWARGMAX_SINGLE", "ROWARGMIN_SINGLE"}
_LAUNDERING |= {"QUANTIZE_SYM", "QUANTIZE_ASYM"}


class Tainted(KernelFault):
    """Raised at an op that stores a NaN in an argument, or decides something by one."""


def has_nan(tensor: Tensor) -> bool:
    # A sum is far quicker than a scan, and only a NaN or opposite infinities make it NaN.
    return tensor.is_floating_point() and bool(tensor.sum().isnan() and tensor.isnan().any())


def untainted(*tensors: Tensor) -> None:
    if any(map(has_nan, tensors)):
        raise Tainted


def must_be_clean(op: Op) -> tuple[Value, ...]:
    to_integer = op.opcode == "CAST" and not op.outputs[0].dtype.is_floating_point
    if op.opcode in _LAUNDERING or to_integer:
        return op.inputs
    return op.inputs[:1] if op.opcode == "INDEX_OUTCAST" else ()


def origin(graph: Graph, op: Op, variables: Mapping[str, object]) -> Finding:
    """Walk back from `op` through the values that its body still holds."""
    body: Body = next(body for body in graph.bodies() if op in body.ops)
    slots = {port.value: port.slots[0] for port in body.reads}

    def tainted(value: Value) -> bool:
        held = variables.get(f"t{value.id}")
        return isinstance(held, torch.Tensor) and has_nan(held)

    reader = op
    while value := next(filter(tainted, op.inputs), None):
        if value in slots:
            index = graph.argument_slots.get(slots[value])
            name = "a local tensor" if index is None else f"argument {graph.arguments[index]}"
            problem = f"the result depends on memory of {name} that was never written, or holds NaN"
            return Finding("fault", reader.location, problem, "Write it before it is read.")
        producers = [other for other in body.ops if value in other.outputs]
        op = next((p for p in producers if any(map(tainted, p.inputs))), producers[0])
        reader = reader if op.attrs.get("IS_GLOBAL_INPUT") else op
    if op.opcode in ("VIEW", "ASSEMBLE", "RESHAPE"):
        problem = "the result depends on padding, beyond a tile's valid shape"
    else:
        problem = f"{op.opcode} gives NaN, from padding or from its arithmetic"
    remedy = "Give each operand the same valid_shape, or fill the padding with pypto.fillpad."
    return Finding("fault", op.location, problem, remedy)
