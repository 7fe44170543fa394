"""What a kernel is. Importing this imports pypto, without its side effects."""

from typing import Any, TypeAlias

from zoo_core.host.importing import import_pypto

_pypto = import_pypto()

Kernel: TypeAlias = Any
"""What `@pypto.frontend.jit` returns, and so what an `@op` function returns."""


def is_kernel(value: object) -> bool:
    return isinstance(value, _pypto.frontend.parser.entry.JitCallableWrapper)
