"""What a kernel is. Importing this imports pypto, without its side effects."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias, cast

from zoo_core.errors import ZooError
from zoo_core.host.importing import import_pypto

if TYPE_CHECKING:
    from torch import Tensor

    from zoo_core.ops.definition import Op

_pypto = import_pypto()

Jit: TypeAlias = Any
"""What `@pypto.frontend.jit` returns. PyPTO has no type annotations."""


@dataclass(frozen=True)
class Kernel:
    """A PyPTO kernel, with what zoo knows about it. An `@op` function returns one.

    A plain `@pypto.frontend.jit` function will do wherever zoo takes a kernel.
    """

    jit: Jit
    """What runs. Two kernels are equal if they have the same one."""
    op: "Op | None" = field(default=None, compare=False, repr=False)
    """The op that `jit` was made from. Fusing needs its `emit`, and tuning its `tilings`."""
    naive: Callable[..., None] | None = field(default=None, compare=False, repr=False)
    """Takes the arguments of a launch, and writes what the kernel should, in plain torch."""

    @staticmethod
    def of(kernel: "Kernel | Jit") -> "Kernel":
        """A kernel as it is, or the record of a plain `jit` function."""
        if not is_kernel(kernel):
            raise ZooError(f"{kernel!r} is not a kernel: decorate it with @pypto.frontend.jit")
        return kernel if isinstance(kernel, Kernel) else Kernel(kernel)

    def __call__(self, *args: object, **kwargs: object) -> "Tensor":
        """Launch it through PyPTO. In a `Module`'s `forward`, the runner launches it instead.

        The result's type is for that use: the outputs that were left out. Unpack several.
        """
        return cast("Tensor", self.jit(*args, **kwargs))

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            """`@op` once returned the `jit` function itself, so its attributes stay in reach."""
            return getattr(object.__getattribute__(self, "jit"), name)


def is_kernel(value: object) -> bool:
    return isinstance(value, Kernel | _pypto.frontend.parser.entry.JitCallableWrapper)
