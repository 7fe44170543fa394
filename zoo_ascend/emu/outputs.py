"""Check that a launch writes all of each output, whatever the caller had put there."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from zoo_ascend.emu.program import Program
from zoo_ascend.graph.findings import refusal, warn
from zoo_ascend.graph.ir import Apply, Body, Expr, Graph, Node, scalar_sources
from zoo_ascend.platform import poison
from zoo_core.errors import Finding, KernelError


def run_checking_outputs(program: Program, tensors: Sequence[Tensor]) -> None:
    """`program` must have its checks on.

    A lenient one only warns of a part left unwritten, if the caller had filled that part.
    """
    graph = program.graph
    _refuse_dropped_writes(program)
    _refuse_lost_results(program)
    stores = _stores_to_outputs(graph)
    read = {tensors[index].data_ptr() for index in read_arguments(graph)}
    written = {
        index: torch.zeros_like(tensors[index], dtype=torch.bool)
        for index in stores
        if tensors[index].data_ptr() not in read  # a tensor passed twice is updated in place
    }

    def stored(index: int, region: Tensor | None) -> None:
        if index in written and region is not None:
            start = region.storage_offset() - tensors[index].storage_offset()
            written[index].as_strided(region.shape, region.stride(), start).fill_(True)

    program.run(tensors, stored)
    for index, mask in written.items():
        if mask.all():
            continue
        location, left = stores[index], ~mask
        problem = (
            f"{graph.arguments[index]}{left.nonzero()[0].tolist()} was never written "
            f"({int(left.sum())} of its {left.numel()} elements)"
        )
        remedy = "Have the loops reach every tile, and the ragged last one too."
        if not program.lenient or _is_poison(tensors[index].detach()[left]):
            raise _unwritten(graph, location, problem, remedy)
        warn(graph.name, Finding("unwritten", location, problem, remedy))


def _unwritten(graph: Graph, location: str, problem: str, remedy: str) -> KernelError:
    return refusal(f"kernel {graph.name},", [Finding("unwritten", location, problem, remedy)])


def _is_poison(values: Tensor) -> bool:
    return bool(
        (values.isnan() if values.is_floating_point() else values == poison(values.dtype)).all()
    )


def _refuse_dropped_writes(program: Program) -> None:
    """PyPTO drops a write to a local that nothing reads, even if that local aliases an argument."""
    graph = program.traced
    arguments: dict[str, str] = {}  # by the name of their in-place reshape
    for body in graph.bodies():
        aliases, ports = body.aliases(), {port.value for port in body.writes}
        used = ports | {value for op in body.ops for value in op.inputs}
        for op in (op for op in body.ops if op.opcode == "ASSEMBLE" and op.outputs[0].name):
            target, slot = op.outputs[0], aliases.get(op.inputs[0])
            if op.is_move and slot is not None and slot in graph.argument_slots:
                arguments[target.name] = graph.arguments[graph.argument_slots[slot]]
            elif not op.is_move and target not in used and target.name in arguments:
                problem = (
                    f"{arguments[target.name]} was never written, "
                    "since PyPTO drops a write to an in-place reshape that nothing reads"
                )
                remedy = "Fill a local tensor, and move its reshape into the output."
                raise _unwritten(graph, op.location, problem, remedy)


def _refuse_lost_results(program: Program) -> None:
    """`out = x * 2` binds the name `out` to a new tensor, and leaves the argument as it was."""
    graph = program.graph
    written = graph.written_arguments()
    used = {*written, *read_arguments(graph)}
    idle = {name for index, name in enumerate(graph.arguments) if index not in used}
    moves = [(body, op) for body in program.traced.bodies() for op in body.ops if op.is_move]
    for body, op in moves:
        if (name := op.outputs[0].name) in idle:
            problem = f"{name} was never written, since `{name} = ...` only names a new tensor"
            raise _unwritten(graph, body.location_of(op), problem, f"Write `{name}[:] = ...`.")
    if not written:
        problem = "its output was never written, for it writes to none of its arguments"
        remedy = "Store the result with `out[:] = y`, in the same loop body that computes it."
        raise _unwritten(graph, graph.source, problem, remedy)


def read_arguments(graph: Graph) -> set[int]:
    slots = set()
    for body in graph.bodies():
        operands = {value for op in body.ops for value in op.inputs}
        slots |= {port.slots[0] for port in body.reads if port.value in operands}
    scalars = scalar_sources(graph.nodes)
    return {index for slot, index in graph.argument_slots.items() if slot in slots} | {
        index for index, name in enumerate(graph.arguments) if f"ARG_{name}" in scalars
    }


def _stores_to_outputs(graph: Graph) -> dict[int, str]:
    """A line that writes each output.

    An output is an argument that is only written, at places that no tensor's values decide. Any
    other, such as a cache, is meant to keep some of what it held.
    """
    stores: dict[int, str] = {}
    kept = read_arguments(graph)
    for body, deciding in _bodies_and_what_decides_them(graph.nodes, ()):
        slots = {port.value: port.slots for port in body.writes}
        for op in (op for op in body.ops if op.opcode == "ASSEMBLE"):
            indices = [graph.argument_slots.get(slot) for slot in slots.get(op.outputs[0], ())]
            exprs = (*deciding, *op.offsets, *op.inputs[0].valid)
            for index in (index for index in indices if index is not None):
                stores.setdefault(index, body.location_of(op))
                if op.attrs.get("atomic_add") or any(map(_reads_a_tensor, exprs)):
                    kept.add(index)
    return {index: place for index, place in stores.items() if index not in kept}


def _bodies_and_what_decides_them(
    nodes: Iterable[Node], outer: tuple[Expr, ...]
) -> Iterator[tuple[Body, tuple[Expr, ...]]]:
    for node in nodes:
        if isinstance(node, Body):
            yield node, outer
            continue
        for branch in node.branches:
            own = (node.begin, node.end, node.step, *(test for test, _ in branch.conditions))
            yield from _bodies_and_what_decides_them(branch.nodes, outer + own)


def _reads_a_tensor(expr: Expr) -> bool:
    return isinstance(expr, Apply) and (
        expr.function.startswith(("RUNTIME_GetInputData", "RUNTIME_GetTensorData"))
        or any(map(_reads_a_tensor, expr.operands))
    )
