"""Read PyPTO's `program.json` into a `Graph`."""

import ast
import ctypes
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from zoo_ascend.graph.assembly import with_plain_stores
from zoo_ascend.graph.call import Signature
from zoo_ascend.graph.dtypes import torch_dtype
from zoo_ascend.graph.ir import (
    Apply,
    Body,
    Branch,
    Expr,
    Graph,
    Loop,
    Node,
    Op,
    Port,
    Value,
    computed_scalars,
)

Json = dict[str, Any]

_ENTRY, _LOOP = 2, 3
_CONSTANT, _SYMBOL = 0, 1
_UNARY = {0: "pos", 1: "neg", 2: "not"}
_BINARY = dict(
    enumerate(["+", "-", "*", "/", "%", "==", "!=", "<", "<=", ">", ">=", "min", "max"], start=3)
)
_SYNONYMS = {"Log1p": "LOG1P", "ATOMIC_RMW": "ASSEMBLE"}  # of later releases
_COUNTED = {17: "min", 18: "max"}
_PRINTED_OPERATORS: dict[type[ast.AST], str] = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.Div: "/",
    ast.Mod: "%",
    ast.Eq: "==",
    ast.NotEq: "!=",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
    ast.UAdd: "pos",
    ast.USub: "neg",
    ast.Not: "not",
}
_PRINTED_FUNCTIONS = {
    "RUNTIME_Min": "min",
    "RUNTIME_Max": "max",
    "RUNTIME_Eq": "==",
    "RUNTIME_Ne": "!=",
}


def parse_program(program: Json, signature: Signature) -> Graph:
    names = tuple(parameter.name for parameter in signature.tensors)
    slots = _argument_slots(program, names)
    return parse_graph(program, signature.name, signature.source, names, slots)


def _entry(program: Json) -> Json:
    functions: list[Json] = program["functions"]
    return next(function for function in functions if function["functype"] == _ENTRY)


def parse_graph(
    program: Json, name: str, source: str, arguments: tuple[str, ...], slots: Mapping[int, int]
) -> Graph:
    functions = {int(function["hash"]): function for function in program["functions"]}

    def nodes_of(function: Json) -> tuple[Node, ...]:
        calls = {op["opmagic"]: op for op in function["operations"] if op["opcode"] == "CALL"}

        def called(*magics: int) -> tuple[Node, ...]:
            callees = (functions[int(calls[magic]["calleehash"])] for magic in magics)
            return tuple(node for callee in callees for node in nodes_of(callee))

        if function["functype"] != _LOOP:
            return called(*calls) if calls else (_body(function, source),)
        loop = function["dynamic"]
        branches = [
            Branch(tuple((parse_expr(c), wanted) for c, wanted in conditions or ()), called(magic))
            for magic, conditions in loop.get("paths", ())
        ] or [Branch((), called(*calls))]
        bounds = (parse_expr(loop[key]) for key in ("begin", "end", "step"))
        begin, end, step = bounds
        location = _location(function, source)
        return (Loop(loop["itername"], begin, end, step, tuple(branches), location),)

    return Graph(name, source, arguments, slots, nodes_of(_entry(program)))


def _location(entry: Json, otherwise: str) -> str:
    return f"{entry['file']}:{entry['line']}" if "file" in entry else otherwise


def parse_expr(flat: Sequence[Any]) -> Expr:
    return _next_expr(iter(flat))


def _next_expr(tokens: Iterator[Any]) -> Expr:
    kind, head = next(tokens), next(tokens)
    if kind == _CONSTANT:
        return ctypes.c_int64(head).value  # negative constants are written as unsigned
    if kind == _SYMBOL:
        return str(head)
    count = 1 if head in _UNARY else 2 if head in _BINARY else next(tokens)
    operands = tuple(_next_expr(tokens) for _ in range(count))
    if operator := (_UNARY | _BINARY | _COUNTED).get(head):
        return Apply(operator, operands)
    return _call(str(operands[0]), operands[1:])


def _call(function: str, operands: tuple[Expr, ...]) -> Apply:
    if function == "RUNTIME_GetInputData":  # since 0.2.1, with the element's type second
        argument, _, *index = operands
        return Apply(f"RUNTIME_GetInputDataInt32Dim{len(index)}", (argument, *index))
    return Apply(function, operands)


def _from_text(text: str) -> Expr:
    """PyPTO prints an expression as C, with all its brackets."""
    return _printed_expr(ast.parse(text.replace("(!", "(not "), mode="eval").body)


def _printed_expr(node: ast.expr) -> Expr:
    if isinstance(node, ast.Name):
        return node.id
    if isinstance(node, ast.BinOp) and type(node.op) in _PRINTED_OPERATORS:
        return Apply(
            _PRINTED_OPERATORS[type(node.op)], (_printed_expr(node.left), _printed_expr(node.right))
        )
    if isinstance(node, ast.Compare) and type(node.ops[0]) in _PRINTED_OPERATORS:
        sides = (node.left, *node.comparators)
        return Apply(_PRINTED_OPERATORS[type(node.ops[0])], tuple(map(_printed_expr, sides)))
    if isinstance(node, ast.UnaryOp) and type(node.op) in _PRINTED_OPERATORS:
        return Apply(_PRINTED_OPERATORS[type(node.op)], (_printed_expr(node.operand),))
    if isinstance(node, ast.Call):
        name = ast.unparse(node.func)
        return _call(_PRINTED_FUNCTIONS.get(name, name), tuple(map(_printed_expr, node.args)))
    if isinstance(node, ast.Constant) and isinstance(node.value, int):
        return node.value
    return Apply(ast.unparse(node), ())  # refused by name if it is ever evaluated


def _attributes(op: Json) -> Json:
    attributes = {k.removeprefix("op_attr_"): v for k, v in op.get("op_attr", {}).items()}
    if "DYN_SCALAR" in attributes:  # `recovery` found it in the text dump
        attributes["DYN_SCALAR"] = _from_text(attributes["DYN_SCALAR"])
    if op["opcode"] == "ATOMIC_RMW":  # as a split-K matmul's stores are
        attributes |= {"atomic_add": True, "dassemble": True}
    if op["opcode"] == "OP_DUMP":  # `printing` put these in its text
        notes = json.loads(attributes.get("format") or attributes["fname"])
        attributes["text"], attributes["condition"] = notes["text"], _from_text(notes["condition"])
        attributes["scalars"] = tuple(map(_from_text, notes["scalars"]))
    return attributes


def _argument_slots(program: Json, names: Sequence[str]) -> dict[int, int]:
    """The arguments hold consecutive slots, below those of any local that reuses their names."""
    firsts = [slot - index for slot, index in named_slots(program, names).items()]
    return {min(firsts) + index: index for index in range(len(names))} if firsts else {}


def named_slots(program: Json, names: Sequence[str]) -> dict[int, int]:
    """The lowest slot under each of the names that the program uses, with that name's index."""
    entry = _entry(program)
    symbols = {raw["rawmagic"]: raw.get("symbol") for raw in entry["rawtensors"]}
    named = {tensor["magic"]: symbols[tensor["rawtensor"]] for tensor in entry["tensors"]}
    found: dict[int, list[int]] = defaultdict(list)
    for magic, slots in entry["incasts"] + entry["outcasts"]:
        if slots and named[magic] in names:
            found[names.index(named[magic])] += slots
    return {min(slots): index for index, slots in found.items()}


def _body(function: Json, kernel_source: str) -> Body:
    raws = {raw["rawmagic"]: raw for raw in function["rawtensors"]}
    values = {
        tensor["magic"]: Value(
            id=tensor["magic"],
            dtype=torch_dtype(raws[tensor["rawtensor"]]["datatype"]),
            shape=tuple(tensor["shape"]),
            valid=tuple(map(parse_expr, tensor.get("dynvalidshape", ()))) or tuple(tensor["shape"]),
            name=raws[tensor["rawtensor"]].get("symbol", ""),
        )
        for tensor in function["tensors"]
    }
    reads, writes = (
        tuple(Port(values[magic], tuple(slots)) for magic, slots in function[side])
        for side in ("incasts", "outcasts")
    )
    ops = [
        Op(
            opcode=_SYNONYMS.get(op["opcode"], op["opcode"]),
            inputs=tuple(values[magic] for magic in op["ioperands"]),
            outputs=tuple(values[magic] for magic in op["ooperands"]),
            attrs=_attributes(op),
            offsets=_offsets(op),
            location=_location(op, kernel_source),
        )
        for op in function["operations"]
    ]
    return with_plain_stores(Body(reads, writes, _in_dependency_order(ops, writes)))


def _offsets(op: Json) -> tuple[Expr, ...]:
    if op["opcode"] not in ("VIEW", "ASSEMBLE", "ASSEMBLE_SSA", "ATOMIC_RMW"):
        return ()
    _memory_type, rank, *rest = op["attr"]
    static, dynamic_rank, dynamic = rest[:rank], rest[rank], rest[rank + 1 :]
    return tuple(map(parse_expr, dynamic[:dynamic_rank])) or tuple(static)


def producers_needed(op: Op, writes: Sequence[Port]) -> Iterator[Value]:
    """An op's operands, and the computed scalars in its offsets, which no operand records."""
    yield from op.inputs
    shaping = () if op.opcode == "ASSEMBLE" else op.outputs
    for expr in (
        *op.offsets,
        op.attrs.get("DYN_SCALAR", 0),
        *(size for value in shaping for size in value.valid),
    ):
        yield from (writes[index].value for written, index in computed_scalars(expr) if written)


def _in_dependency_order(ops: Sequence[Op], writes: Sequence[Port]) -> tuple[Op, ...]:
    producers: dict[Value, list[Op]] = defaultdict(list)
    for op in ops:
        for value in op.outputs:
            producers[value].append(op)
    ordered: dict[Op, None] = {}
    entered: set[Op] = set()
    stack = list(reversed(ops))
    while stack:
        op = stack[-1]
        if op in entered:
            ordered[stack.pop()] = None
            continue
        entered.add(op)
        needed = [p for value in producers_needed(op, writes) for p in producers[value]]
        stack += reversed([producer for producer in needed if producer not in entered])
    return tuple(ordered)
