"""`--override OP=FILE.py:NAME`: an author's variant of a kernel, in a model, with no package."""

import inspect
import sys
import traceback
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from zoo_ascend.graph.call import Parameter, signature_of
from zoo_core.discovery.registry import Plugin
from zoo_core.errors import ZooError, first_line
from zoo_core.plugin.kernel import Kernel, is_kernel


class Override:
    """OP is a kernel's name in the model, or an op's name, which stands for all of its kernels.

    NAME is a kernel, or a function that is given the op's sizes by name and returns one.
    """

    def __init__(self, text: str) -> None:
        self.text = text
        self.target, _, place = text.partition("=")
        file, _, name = place.rpartition(":")
        if not (self.target and file and name):
            raise ZooError(f"--override takes OP=FILE.py:NAME, not {text!r}")
        self._file = Path(file).expanduser().absolute()
        self._variant: Any = getattr(self._load(), name, None)
        if not callable(self._variant):
            raise self._error(f"{file} has no kernel or function named {name!r}")
        self._made: dict[Kernel, Kernel] = {}

    def _load(self) -> ModuleType:
        """From the source itself, since a .pyc can miss an edit made within the same second."""
        try:
            source = self._file.read_bytes()
        except OSError as error:
            raise self._error(f"cannot read {self._file}: {error.strerror}") from error
        module = ModuleType(f"zoo_override_{id(self)}")
        module.__file__ = str(self._file)
        sys.modules[module.__name__] = module
        try:
            with redirect_stdout(sys.stderr):  # a stray print would spoil --json
                exec(compile(source, self._file, "exec", dont_inherit=True), vars(module))
        except (Exception, SystemExit) as error:
            raise self._failure(error) from error
        return module

    def matches(self, name: str, kernel: Kernel) -> bool:
        return self.target in (name, signature_of(kernel).name)

    def variant_of(self, name: str, original: Kernel) -> Kernel:
        if original not in self._made:
            variant = self._variant if is_kernel(self._variant) else self._build(original)
            if not is_kernel(variant):
                raise self._error(f"the function returned {type(variant).__name__}, not a kernel")
            self._require_same_tensors(name, original, variant)
            if hasattr(original, "op") and not getattr(getattr(variant, "op", None), "naive", None):
                variant.op = original.op  # for its naive version
            self._made[original] = variant
        return self._made[original]

    def _build(self, original: Kernel) -> Kernel:
        sizes = original.op.sizes if hasattr(original, "op") else {}
        parameters = inspect.signature(self._variant).parameters
        takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        wanted = {name: size for name, size in sizes.items() if takes_all or name in parameters}
        try:
            with redirect_stdout(sys.stderr):
                return self._variant(**wanted)
        except Exception as error:
            raise self._failure(error, f". The op's sizes are {', '.join(sizes)}") from error

    def _require_same_tensors(self, name: str, original: Kernel, variant: Kernel) -> None:
        theirs, ours = signature_of(original).tensors, signature_of(variant).tensors
        if len(theirs) != len(ours) or not all(map(_fits, theirs, ours)):
            raise self._error(
                f"kernel {name} takes {_described(theirs)}, and the variant {_described(ours)}"
            )

    def _failure(self, error: BaseException, hint: str = "") -> ZooError:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(self._file)]
        where = f"{self._file}:{lines[-1]}: " if lines else ""
        return self._error(f"{where}{type(error).__name__}: {first_line(error)}{hint}")

    def _error(self, problem: str) -> ZooError:
        return ZooError(f"--override {self.text}: {problem}")


def _fits(theirs: Parameter, ours: Parameter) -> bool:
    pairs = [*zip(theirs.sizes, ours.sizes, strict=False), (theirs.dtype, ours.dtype)]
    return all(a is None or b is None or a == b for a, b in pairs)


def _described(tensors: Sequence[Parameter]) -> str:
    def one(tensor: Parameter) -> str:
        sizes = ", ".join("any" if size is None else str(size) for size in tensor.sizes)
        return f"{tensor.name} [{sizes}] {str(tensor.dtype or '').removeprefix('torch.')}".strip()

    return f"({', '.join(map(one, tensors))})"


@dataclass(frozen=True)
class _Overridden(Plugin):
    overrides: tuple[Override, ...] = ()

    def call(self, hook: str, **arguments: object) -> Any:
        answer = super().call(hook, **arguments)
        if hook != "build_kernels":
            return answer
        return {name: self._chosen(name, kernel) for name, kernel in answer.items()}

    def _chosen(self, name: str, kernel: Kernel) -> Kernel:
        matching = [override for override in self.overrides if override.matches(name, kernel)]
        if len(matching) > 1:
            texts = " and ".join(override.text for override in matching)
            raise ZooError(f"--override {texts} both replace kernel {name}")
        return matching[0].variant_of(name, kernel) if matching else kernel


def with_overrides(plugin: Plugin, texts: Sequence[str], kernels: Mapping[str, Kernel]) -> Plugin:
    """`kernels` are those of the whole model, since a cut-down one may lack a kernel."""
    overrides = tuple(map(Override, texts))
    for override in overrides:
        if not any(override.matches(name, kernel) for name, kernel in kernels.items()):
            raise ZooError(
                f"--override {override.text}: the model has no kernel or op named "
                f"{override.target!r}. Its kernels are {', '.join(kernels)}"
            )
    return _Overridden(**vars(plugin), overrides=overrides)


def overrides_of(plugin: Plugin) -> list[str]:
    """As they were typed."""
    return [one.text for one in plugin.overrides] if isinstance(plugin, _Overridden) else []
