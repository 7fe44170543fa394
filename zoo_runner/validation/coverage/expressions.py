"""What can be told of a graph's scalar expressions, without running it and as it runs."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from zoo_ascend.emu import memory, scalars
from zoo_ascend.graph.ir import Apply, Expr

Symbols = dict[str, Any]
Range = tuple[float, float]

_RUNTIME = {f.__name__: f for f in (memory.scalar, scalars.quotient, scalars.remainder)}


def parts(expr: Expr) -> Iterator[Apply]:
    if isinstance(expr, Apply):
        yield expr
        for operand in expr.operands:
            yield from parts(operand)


def depends_on_the_step(expr: Expr) -> bool:
    """Whether a workload can steer it, through a dynamic size or a table of integers."""
    functions = [part.function for part in parts(expr)]
    if any(name.startswith("RUNTIME_GetTensorData") for name in functions):
        return False  # only the kernel itself knows a scalar that it computes
    return any(name.startswith("RUNTIME_GetInput") for name in functions)


def moves_with_a_loop(expr: Expr) -> bool:
    """Whether a loop variable is a term of it, and not just an index into a table."""
    if isinstance(expr, Apply):
        is_read = expr.function.startswith("RUNTIME_GetInput")
        return not is_read and any(map(moves_with_a_loop, expr.operands))
    return isinstance(expr, str)


def value_range(expr: Expr) -> Range:
    """Bounds on it, taking sizes, tables and loop variables to be anything from 0 up."""
    if isinstance(expr, int):
        return expr, expr
    if isinstance(expr, str) or expr.function.startswith("RUNTIME_GetInput"):
        return 0, math.inf
    match expr.function, [value_range(operand) for operand in expr.operands]:
        case "+", [(a, b), (c, d)]:
            return a + c, b + d
        case "-", [(a, b), (c, d)]:
            return a - d, b - c
        case "*", [(a, b), (c, d)] if min(a, c) >= 0 and min(b, d) > 0:
            return a * c, b * d
        case "/", [(a, b), (c, d)] if a >= 0 and c == d > 0:
            return a // c, b if math.isinf(b) else b // c
        case "min" | "max" as name, ranges:
            pick = min if name == "min" else max
            return pick(low for low, _ in ranges), pick(high for _, high in ranges)
        case "RUNTIME_GetViewValidShapeDim", [(_, whole), _, (_, tile)]:
            return 0, min(whole, tile)
    return -math.inf, math.inf


def compiled(expr: Expr) -> Callable[[Symbols], int]:
    def source(expr: Expr) -> str:
        if isinstance(expr, Apply):
            return scalars.source_of(expr, source)
        return str(expr) if isinstance(expr, int) else f"symbols[{expr!r}]"

    function: Callable[[Symbols], int] = eval(f"lambda symbols: {source(expr)}", dict(_RUNTIME))
    return function
