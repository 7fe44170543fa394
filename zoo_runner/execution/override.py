"""`--override OP=FILE.py:NAME`: an author's variant of a kernel, in a model, with no package."""

import inspect
import sys
import traceback
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

from zoo_ascend.graph.call import Parameter, signature_of
from zoo_core.compat import current_op_name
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
        return self.target == name or current_op_name(self.target) == signature_of(kernel).name

    def variant_of(self, name: str, original: Kernel) -> Kernel:
        if original not in self._made:
            variant = self._variant if is_kernel(self._variant) else self._build(original)
            if not is_kernel(variant):
                raise self._error(f"the function returned {type(variant).__name__}, not a kernel")
            self._require_same_tensors(name, original, variant)
            # It is judged by the original's naive version. All that runs is its own.
            own = Kernel.of(variant)
            self._made[original] = replace(own, naive=original.naive or own.naive)
        return self._made[original]

    def _build(self, original: Kernel) -> Any:
        sizes = original.op.sizes if original.op else {}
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
