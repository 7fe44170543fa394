"""Turn `pypto.assemble([(tile, offsets), ...], target)` into the ops of the plain `assemble`.

PyPTO records that form as ASSEMBLE_SSA, whose second operand is a view of the target, and whose
result is a new version of the whole target.
"""

from dataclasses import replace

from zoo_ascend.graph.ir import Body, Op, Port, Value


def with_plain_stores(body: Body) -> Body:
    stores = [op for op in body.ops if op.opcode == "ASSEMBLE_SSA"]
    if not stores:
        return body
    viewed = {op.outputs[0]: op.inputs[0] for op in body.ops if op.opcode == "VIEW"}
    earlier = {op.outputs[0]: viewed[op.inputs[1]] for op in stores}
    slots = _slots_updated_in_place(body, earlier)
    views = {op.inputs[1] for op in stores}
    ops: list[Op] = []
    copied: set[Value] = set()
    for op in (op for op in body.ops if views.isdisjoint(op.outputs)):
        if op.opcode != "ASSEMBLE_SSA":
            ops.append(op)
            continue
        version = op.outputs[0]
        attrs = {**op.attrs, "dassemble": version in slots}
        store = replace(op, opcode="ASSEMBLE", inputs=op.inputs[:1], attrs=attrs)
        if version not in slots and version not in copied:
            ops.append(replace(store, inputs=(earlier[version],), offsets=(0,) * len(op.offsets)))
            copied.add(version)
        ops.append(store)
    # A target that only those views read is an output, and must not seem to be an input.
    used = {value for op in ops for value in op.inputs}
    unread = {value for version, value in earlier.items() if version in slots} - used
    ops = [op for op in ops if not (op.attrs.get("IS_GLOBAL_INPUT") and op.outputs[0] in unread)]
    ported = {port.value for port in body.writes}
    ports = (Port(version, (slot,)) for version, slot in slots.items() if version not in ported)
    return Body(body.reads, (*body.writes, *ports), tuple(ops))


def _slots_updated_in_place(body: Body, earlier: dict[Value, Value]) -> dict[Value, int]:
    """The slot of each version that starts as the slot's tensor, and ends as it too."""
    aliases, slots = body.aliases(), {}
    for port in body.writes:
        versions = [port.value]
        while versions[-1] in earlier:
            versions.append(earlier[versions[-1]])
        if (slot := aliases.get(versions.pop())) is not None and slot in port.slots:
            slots.update(dict.fromkeys(versions, slot))
    return slots
