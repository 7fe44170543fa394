"""Have the installed PyPTO accept what later releases spell in another way, with one meaning."""

import ast
import builtins
import inspect
import sys
from collections.abc import Callable
from enum import IntEnum
from functools import cache, reduce, wraps
from typing import Any

import pypto
from pypto import config
from pypto.frontend.parser.parser import Parser

from zoo_ascend.graph.adapter import history, notes

USED: dict[str, str] = {}
"""Each spelling that has been accepted in this process, with the release that it needs."""

Function = Callable[..., Any]

_WITH_PRECISION = "div exp fmod log log10 log2 pow reciprocal remainder rsqrt sqrt"
_RENAMED_KEYWORDS = {
    **{name: {"input_tensor": "input"} for name in ("add", "sub", "mul")},
    **{name: {"self": "input"} for name in ("sin", "cos")},
    "pow": {"base": "input"},
    "pad": {"x": "input", "padding": "pad"},
    "fillpad": {"x": "input"},
}
_MERGE_SETTINGS = ("vec_nbuffer_setting", "cube_nbuffer_setting", "cube_l1_reuse_setting")
_EVERY_SUBGRAPH = -1

notes.MACHINERY.append(__file__)


class PrecisionType(IntEnum):
    INTRINSIC, HIGH_PRECISION = 0, 1


class TopKAlgo(IntEnum):
    MERGE_SORT, RADIX_SELECT = 0, 1


def accept_later_spellings() -> None:
    """For the rest of the process."""
    if history.lacks("9.1"):
        _accept_keywords()
        _accept_names()
    if history.lacks("9.2"):
        _accept_options()
        _accept_front_end_options()
    accept_new_front_end_syntax()
    _replace_op("ceil", _also_dividing)


def note(spelling: str, cann: str) -> None:
    if history.lacks(cann) or cann == history.OLD_JIT:
        USED[spelling] = cann


def _replace_op(name: str, change: Callable[[Function], Function]) -> None:
    """Both the function, under each name that it can be imported by, and the tensor's method."""
    own = getattr(pypto, name)
    changed = wraps(own)(change(own))
    for module in (pypto, pypto.op, sys.modules[own.__module__]):
        if getattr(module, name, None) is own:
            setattr(module, name, changed)
    if method := getattr(pypto.Tensor, name, None):
        setattr(pypto.Tensor, name, wraps(method)(change(method)))


def _also_dividing(ceil: Function) -> Function:
    def call(*args: object, **kwargs: object) -> object:
        if len(args) != 2:
            return ceil(*args, **kwargs)
        note("`pypto.ceil` of two scalars, which is now `pypto.ceildiv`", history.OLD_JIT)
        return pypto.ceildiv(*args)

    return call


def _accept_keywords() -> None:
    def without_last(keyword: str) -> Callable[[Function], Function]:
        """It chooses among algorithms for one result, and this release has just one."""

        def change(op: Function) -> Function:
            count = len(inspect.signature(op).parameters)

            def call(*args: object, **kwargs: object) -> object:
                if kwargs.pop(keyword, None) is not None or len(args) == count + 1:
                    note(f"`{keyword}` of an op, which is ignored here", "9.1")
                    args = args[:count]
                return op(*args, **kwargs)

            return call

        return change

    def renaming(names: dict[str, str]) -> Callable[[Function], Function]:
        def change(op: Function) -> Function:
            def call(*args: object, **kwargs: object) -> object:
                for name in names.keys() & kwargs.keys():
                    note(f"`{name}=` of `{op.__name__}`", "9.1")
                return op(*args, **{names.get(key, key): value for key, value in kwargs.items()})

            return call

        return change

    for name in _WITH_PRECISION.split():
        _replace_op(name, without_last("precision_type"))
    _replace_op("topk", without_last("algo"))
    for name, names in _RENAMED_KEYWORDS.items():
        _replace_op(name, renaming(names))


def _accept_names() -> None:
    def alias(name: str, op: Function) -> Function:
        def call(*args: object, **kwargs: object) -> object:
            note(f"`{name}`", "9.1")
            return op(*args, **kwargs)

        return call

    pypto.PrecisionType, pypto.TopKAlgo = PrecisionType, TopKAlgo
    pypto.index_add_ub = alias("pypto.index_add_ub", pypto.index_add)
    pypto.index_add__ub = alias("pypto.index_add__ub", pypto.index_add_)
    pypto.Tensor.remainder = alias("Tensor.remainder", pypto.remainder)


def _accept_options() -> None:
    """Every option reaches PyPTO through `prepare_options`, whichever call sets it."""
    prepare = config._Options.prepare_options

    def prepare_respelt(options: object) -> dict[str, object]:
        given = {key: value for key, value in prepare(options).items() if not _is_later(key)}
        if history.lacks("9.1"):
            return {key: _respelt(key.rpartition(".")[2], value) for key, value in given.items()}
        return given

    def taking_later_options(setter: Function) -> Function:
        @wraps(setter)
        def call(**options: object) -> None:
            setter(**{name: value for name, value in options.items() if not _is_later(name)})

        return call

    config._Options.prepare_options = prepare_respelt
    for name in ("set_pass_options", "set_codegen_options", "set_debug_options"):
        setattr(pypto, name, taking_later_options(getattr(pypto, name)))


def _is_later(option: str) -> bool:
    name = option.rpartition(".")[2]
    if cann := history.LATER_OPTIONS.get(name):
        note(f"the option `{name}`, which is ignored here", cann)
    return cann is not None


def _respelt(option: str, value: Any) -> object:
    if option in _MERGE_SETTINGS and isinstance(value, dict):
        return _merge_setting(option, value)
    if option == "sg_set_scope" and isinstance(value, tuple | list):
        note("a tuple for `sg_set_scope`, of which only the id counts here", "9.1")
        return value[0]
    if option == "compile_monitor_enable" and type(value) is int:
        note("a number for `compile_monitor_enable`", "9.1")
        return bool(value)
    return value


def _merge_setting(option: str, setting: dict[Any, Any]) -> dict[int, object]:
    respelt = {}
    for key, count in setting.items():
        if isinstance(count, tuple | list):
            note(f"a matrix's side in `{option}`, which is ignored here", "9.1")
        if key == "DEFAULT":
            note(f'"DEFAULT" in `{option}`', "9.1")
        elif isinstance(key, str):  # it names subgraphs in a way that this release cannot
            note(f"a function's or a label's key in `{option}`, which is ignored here", "9.1")
            continue
        number = _EVERY_SUBGRAPH if key == "DEFAULT" else key
        respelt[number] = count[0] if isinstance(count, tuple | list) else count
    return respelt


def _accept_front_end_options() -> None:
    jit = pypto.frontend.jit

    @wraps(jit)
    def with_later_options(*args: object, **options: object) -> object:
        for name in ("new_ir", "create_new_logical_tensor"):
            if options.pop(name, None) is not None:
                note(f"`{name}` of `jit`", "9.2")
        return jit(*args, **options)

    pypto.frontend.jit = with_later_options


@cache
def accept_new_front_end_syntax() -> None:
    """CANN 9.2's new front end takes more of Python than the parser, which zoo traces with."""
    parse = Parser.parse

    def parse_respelt(parser: Any) -> object:
        function = parser.diag.source.as_ast()
        if _is_none(function.returns):
            note("`-> None` on a kernel", "9.2")
            function.returns = None
        last = function.body[-1]
        if isinstance(last, ast.Return) and (last.value is None or _is_none(last.value)):
            note("`return` at a kernel's end", "9.2")
            function.body.pop()
        for name in ("min", "max"):
            if parser._parsed_extra_vars.get(name) is getattr(builtins, name):
                parser._parsed_extra_vars[name] = _also_of_symbols(name)
        return parse(parser)

    Parser.parse = parse_respelt


def _is_none(node: ast.AST | None) -> bool:
    return isinstance(node, ast.Constant) and node.value is None


def _also_of_symbols(name: str) -> Function:
    def call(*args: Any, **kwargs: object) -> object:
        if any(isinstance(arg, pypto.SymbolicScalar) and not arg.is_concrete() for arg in args):
            note(f"Python's `{name}` of a symbolic scalar", "9.1")
            return reduce(getattr(pypto, name), args)
        return getattr(builtins, name)(*args, **kwargs)

    call.__module__ = "builtins"  # or the parser would read it as a helper of the kernel's
    return call
