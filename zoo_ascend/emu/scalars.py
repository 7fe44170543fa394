"""Scalar expressions as Python source."""

from collections.abc import Callable

from zoo_ascend.graph.ir import Apply, Expr
from zoo_core.errors import ZooError

_INFIX = frozenset(["+", "-", "*", "==", "!=", "<", "<=", ">", ">="])
_TEMPLATES = {
    "pos": "{}",
    "neg": "(-{})",
    "not": "(not {})",
    "/": "quotient({}, {})",
    "%": "remainder({}, {})",
    "RUNTIME_GetInputShapeDim": "{}.shape[{}]",
    "RUNTIME_GetInputShapeDimSize": "{}.dim()",
    "RUNTIME_GetViewValidShapeDim": "max(0, min({} - {}, {}))",
    "RUNTIME_TernaryOP": "({1} if {0} else {2})",
    "RUNTIME_IsLoopBegin": "({} == {})",
    "RUNTIME_IsLoopEnd": "({} >= {})",
}


def quotient(a: int, b: int) -> int:
    """The card's scalars are C's: division rounds towards zero."""
    return a // b if (a < 0) == (b < 0) else -(-a // b)


def remainder(a: int, b: int) -> int:
    return a - b * quotient(a, b)


def at_most(expr: Expr, limit: int) -> bool:
    """Whether the expression's form alone shows that it never exceeds `limit`."""
    match expr:
        case int():
            return expr <= limit
        case Apply("min", operands):
            return any(at_most(operand, limit) for operand in operands)
        case Apply("max", operands):
            return all(at_most(operand, limit) for operand in operands)
        case Apply("RUNTIME_GetViewValidShapeDim", (_, _, size)):
            return at_most(size, limit)
    return False


def source_of(expr: Apply, operand_source: Callable[[Expr], str], array_prefix: str = "") -> str:
    """`array_prefix` turns an argument's name into that of the array to read its scalars from."""
    operands = [operand_source(operand) for operand in expr.operands]
    if expr.function in _INFIX:
        return f"({operands[0]} {expr.function} {operands[1]})"
    if expr.function in ("min", "max"):
        return f"{expr.function}({', '.join(operands)})" if operands[1:] else operands[0]
    if expr.function.startswith("RUNTIME_GetInputDataInt32"):
        return f"scalar({array_prefix}{', '.join(operands)})"
    if expr.function in _TEMPLATES:
        return _TEMPLATES[expr.function].format(*operands)
    raise ZooError(f"emu does not know the scalar function {expr.function}")
