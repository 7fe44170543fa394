"""A local tensor that an in-place reshape hands on is the same memory as where it goes."""

from dataclasses import replace

from zoo_ascend.graph.ir import Body, Graph, Port, with_bodies


def with_shared_memory(graph: Graph) -> Graph:
    """Have `local[i:] = tile; out[:] = reshape(local, inplace=True)` write the tile to `out`.

    PyPTO gives such a local no slot of its own, so its earlier tiles would be lost.
    """
    renamed: dict[int, int] = {}
    nodes = with_bodies(graph.nodes, lambda body: _redirected(body, graph, renamed))

    def port(old: Port) -> Port:
        return Port(old.value, tuple(dict.fromkeys(renamed.get(slot, slot) for slot in old.slots)))

    def ports(body: Body) -> Body:
        return Body(tuple(map(port, body.reads)), tuple(map(port, body.writes)), body.ops)

    return replace(graph, nodes=with_bodies(nodes, ports) if renamed else nodes)


def _redirected(body: Body, graph: Graph, renamed: dict[int, int]) -> Body:
    filled = {op.outputs[0] for op in body.ops if op.attrs.get("dassemble")}
    reshapes = {op.outputs[0]: op.inputs[0] for op in body.ops if op.attrs.get("isInplace")}
    for op in body.ops:  # PyPTO adds this copy if the local is read later too
        if op.opcode == "REGISTER_COPY" and op.inputs[0] in reshapes:
            reshapes[op.outputs[0]] = reshapes[op.inputs[0]]
    slots = {port.value: port.slots for port in body.writes}
    moved = set()
    for op in body.ops:
        local = reshapes.get(op.inputs[0]) if op.is_move else None
        if local not in filled or not slots.get(op.outputs[0]):
            continue
        if graph.argument_slots.keys().isdisjoint(own := slots.get(local, ())):
            slots[local], slots[op.outputs[0]] = slots[op.outputs[0]], ()
            renamed.update(dict.fromkeys(own, slots[local][0]))
            moved.add(local)
    if not moved:
        return body
    ops = (
        replace(op, attrs={**op.attrs, "reshaped": True}) if moved.intersection(op.outputs) else op
        for op in body.ops
    )
    return Body(body.reads, tuple(Port(*pair) for pair in slots.items()), tuple(ops))


def reshaped_slots(graph: Graph) -> set[int]:
    """The slots whose memory a body may see in a shape other than that of their tensor."""
    found: set[int] = set()
    for body in graph.bodies():
        slots = {port.value: port.slots for port in body.writes}
        for op in body.ops:
            if op.attrs.get("reshaped"):
                found.update(slots.get(op.outputs[0], ()))
            elif op.is_move:
                found.update(graph.argument_slots.keys() & slots.get(op.outputs[0], ()))
    return found
