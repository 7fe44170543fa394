"""Sums must be kept in FP32. One that is not only doubles the error, so no limit can catch it."""

from collections import defaultdict
from collections.abc import Iterator

import torch

from zoo_ascend.graph.ir import Body, Graph, Op, Value
from zoo_core.errors import KernelError

_NARROW = (torch.bfloat16, torch.float16)
_COPIES = ("VIEW", "ASSEMBLE", "RESHAPE", "REGISTER_COPY", "CAST")
_SUMS = ("ADD", "ROWSUM_SINGLE", "CUM_SUM", "INDEX_ADD")


def require_wide_accumulation(graph: Graph) -> None:
    carried = (op for body in graph.bodies() for op in _rounded_running_sums(graph, body))
    for op in (*_rounded_products(graph), *carried):
        dtype = str(op.outputs[0].dtype).removeprefix("torch.")
        raise KernelError(
            f"kernel {graph.name}, {op.location}: it accumulates in {dtype}. This result is "
            "rounded before its sum is finished or stored in FP32: keep it in FP32 until then"
        )


def _rounded_products(graph: Graph) -> Iterator[Op]:
    """Ops that round a product which is then added to something, or passed off as FP32."""
    # By slot or value: the op that rounded the product, or None for a product still in FP32.
    products: dict[int | Value, Op | None] = {}
    for body in [*graph.bodies()] * 2:  # twice, for what a loop carries back
        products |= {p.value: products[s] for p in body.reads for s in p.slots if s in products}
        for op in body.ops:
            result = op.outputs[0] if op.outputs else None
            sources = [products[value] for value in op.inputs if value in products]
            rounding = next(filter(None, sources), None)
            narrow = result is not None and result.dtype in _NARROW
            if rounding and op.opcode in _SUMS:
                yield rounding
            elif result and op.opcode == "A_MUL_B":
                products[result] = op if narrow else None
                if narrow and op.attrs.get("enable_split_k"):
                    yield op
            elif result and sources and op.opcode in (*_COPIES, "ADD"):
                products[result] = rounding or (op if narrow else None)
        for port in body.writes:
            if port.value in products:
                products |= dict.fromkeys(
                    set(port.slots) - {*graph.argument_slots}, products[port.value]
                )
                stored = not graph.argument_slots.keys().isdisjoint(port.slots)
                if stored and port.value.dtype == torch.float32 and (op_ := products[port.value]):
                    yield op_


def _rounded_running_sums(graph: Graph, body: Body) -> Iterator[Op]:
    """Ops that round a local tensor on its way through a sum, from one iteration to the next."""
    written = {slot: port.value for port in body.writes for slot in port.slots}
    for port in body.reads:
        slot = port.slots[0]
        if slot in graph.argument_slots or slot not in written:
            continue
        # For each value, the ways that the old value reaches it: (summed, the op that rounded it).
        ways: dict[Value, set[tuple[bool, Op | None]]] = defaultdict(set)
        ways[port.value].add((False, None))
        for op in body.ops:
            if op.outputs and op.opcode in (*_COPIES, *_SUMS, "MUL", "MULS"):
                narrow = op if op.outputs[0].dtype in _NARROW and op.opcode != "VIEW" else None
                ways[op.outputs[0]] |= {
                    (summed or op.opcode in _SUMS, rounding or narrow)
                    for value in op.inputs
                    for summed, rounding in ways[value]
                }
        yield from (rounding for summed, rounding in ways[written[slot]] if summed and rounding)
