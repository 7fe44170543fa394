"""An op: a plain function that emits PyPTO loops, with a naive torch version beside it."""

import inspect
import linecache
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, wraps
from itertools import count
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any, ParamSpec, TypeAlias

import pypto

from zoo_core.ops.cache_key import cache_key
from zoo_core.ops.tiles import Tile, jit_options
from zoo_core.plugin.kernel import Jit, Kernel

Arguments: TypeAlias = SimpleNamespace
"""What a naive version is given: each parameter of `emit` as an attribute, None if left out."""
OpParameters = ParamSpec("OpParameters")

_MOST_KERNELS = 2048
_entry_numbers = count()


@dataclass(frozen=True)
class Op:
    """One operation at fixed sizes. A kernel that `op` made has it as `kernel.op`.

    `emit` is a plain function that emits the loops. Its parameters are annotated as those of a
    `pypto.frontend.jit` kernel: tensors with the outputs last, then options such as `tile_rows`.
    A tensor annotated with None is left out of the kernel, and `emit` gets None for it.

    `naive` does the same in plain torch, and also writes its outputs in place.
    """

    emit: Callable[..., None]
    naive: Callable[[Arguments], None] | None = None
    jit_options: Mapping[str, Any] = field(default_factory=jit_options)
    tilings: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """What `zoo tune` may try: values for keyword arguments that change the speed alone."""
    name: str = ""
    """The name of the function that `op` decorates."""
    sizes: Mapping[str, Any] = field(default_factory=dict)
    """The arguments that this function was called with."""
    kernel_for: Callable[..., Kernel] | None = None
    """That function, as decorated."""
    key: Hashable = None
    """Equal for ops that were made by the same code from the same sizes."""

    @property
    def parameters(self) -> dict[str, Any]:
        """The kernel's parameters in order, each with its annotation."""
        listed = inspect.signature(self.emit).parameters.values()
        return {p.name: p.annotation for p in listed if p.annotation is not None}

    def run_naive(self, *tensors: Any, **options: object) -> None:
        """Run the naive version on the arguments of a launch, outputs included."""
        if self.naive is None:
            raise TypeError(f"op {self.name} has no naive version")
        self.naive(Arguments(**self._by_name(tensors, options)))

    def __call__(self, *tensors: Tile, **options: object) -> Any:
        """Emit the loops inside another kernel.

        As in a launch, outputs left out at the end are made, with as many rows as the first
        tensor has, and are returned. The loops start only when all earlier ones have finished.
        """
        types = [kind for kind in self.parameters.values() if isinstance(kind, pypto.Tensor)]
        outputs = [_local(kind, tensors[0].shape[0]) for kind in types[len(tensors) :]]
        for _ in pypto.loop(1, submit_before_loop=True):
            self.emit_on(*tensors, *outputs, **options)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def emit_on(self, *tensors: Tile, **options: object) -> None:
        """`emit` on all the arguments of a launch, with no wait for earlier loops."""
        self.emit(**self._by_name(tensors, options))

    def _by_name(self, tensors: Sequence[Any], options: Mapping[str, object]) -> dict[str, Any]:
        absent = dict.fromkeys(inspect.signature(self.emit).parameters)
        return {**absent, **dict(zip(self.parameters, tensors, strict=False)), **options}


def op(define: Callable[OpParameters, Op]) -> Callable[OpParameters, Kernel]:
    """Decorate a function from sizes to an `Op`, so that it returns a kernel that runs the op.

    Equal sizes give the same kernel, so layers that are alike are traced only once. The kernel is
    a new one if a function or a constant that the op uses has been replaced since.
    """
    signature = inspect.signature(define)

    @wraps(define)
    def kernel_for(*args: OpParameters.args, **kwargs: OpParameters.kwargs) -> Kernel:
        sizes = signature.bind(*args, **kwargs)
        sizes.apply_defaults()

        def described() -> Op:
            made = define(*args, **kwargs)
            # A copy of another op's record may offer tilings that this function does not take.
            own = {name: values for name, values in made.tilings.items() if name in sizes.arguments}
            made = replace(made, tilings=own)
            return replace(made, name=define.__name__, sizes=sizes.arguments, kernel_for=kernel_for)

        return _kernel(_Definition(cache_key(define, sizes.arguments), described))

    return kernel_for


@dataclass(frozen=True)
class _Definition:
    key: Hashable
    make: Callable[[], Op] = field(compare=False)


@lru_cache(_MOST_KERNELS)
def _kernel(definition: _Definition) -> Kernel:
    defined = replace(definition.make(), key=definition.key)
    emit, types = defined.emit, defined.parameters
    given = [name if name in types else "None" for name in inspect.signature(emit).parameters]
    function = entry_point(defined.name, types, given, emit, emit.__code__)
    jit = parsed_jit(function, **defined.jit_options)
    return Kernel(jit, defined, defined.run_naive if defined.naive else None)


def parsed_jit(function: Callable[..., None], **options: Any) -> Jit:
    """CANN 9.2's `jit` has a second front end, which cannot run an op's plain Python."""
    parser = {"new_ir": False} if hasattr(pypto, "pil") else {}
    return pypto.frontend.jit(**options | parser)(function)


def _local(annotation: Any, rows: Any) -> Tile:
    shape = [size if type(size) is int else rows for size in annotation.shape]
    return pypto.tensor(shape, annotation.dtype)


def entry_point(
    name: str,
    types: Mapping[str, Any],
    arguments: Sequence[str],
    emit: Callable[..., None],
    place: CodeType,
) -> Callable[..., None]:
    """A function with exactly the parameters in `types`, which calls `emit` with `arguments`.

    `jit` parses a function's source and takes no `*args`, so the source has to be written out.
    """
    parameters = ", ".join(f"{parameter}: _types[{parameter!r}]" for parameter in types)
    lines = ["\n"] * (place.co_firstlineno - 1)
    lines.append(f"def {name}({parameters}): _emit({', '.join(arguments)})\n")
    file, scope = f"<op {next(_entry_numbers)}>", {"_types": types, "_emit": emit}
    linecache.cache[file] = 0, None, lines, file
    exec(compile("".join(lines), file, "exec"), scope)
    written: Any = scope[name]
    # The same function at the file and line of `place`, which is where messages should point.
    located = FunctionType(written.__code__.replace(co_filename=place.co_filename), scope)
    return wraps(written)(located)
