"""`Module`: a part of a model that declares each weight, cache and kernel once."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy
from functools import partial
from itertools import count
from typing import Any, ClassVar, Generic, ParamSpec, Protocol, Self, TypeVar

from torch import Tensor

from zoo_core.compat import ModuleCompat
from zoo_core.errors import ZooError
from zoo_core.layers.declarations import IfStored, Weight, joined
from zoo_core.plugin import Cache, Checkpoint, Kernel, Launcher, QuantConfig, Step, Stored, Tensors
from zoo_core.plugin.kernel import is_kernel

Declared = TypeVar("Declared")
Inputs = ParamSpec("Inputs")
Output = TypeVar("Output", covariant=True)


class KernelNames(dict[str, Kernel]):
    """A model's kernels by name. Two different kernels never get the same one."""

    def name_of(self, wanted: str, kernel: Kernel) -> str:
        """`wanted` or, if another kernel has that, `wanted_2` and so on."""
        names = (f"{wanted}_{number}" if number > 1 else wanted for number in count(1))
        own = _definition(kernel)
        return next(name for name in names if _definition(self.setdefault(name, kernel)) == own)


def _definition(kernel: Kernel) -> object:
    """An op's kernel may be made twice. Its code and its sizes say whether it is the same."""
    kernel = Kernel.of(kernel)
    return kernel.op.key if kernel.op else kernel.jit


def _launch(launch: Launcher, name: str, /, *tensors: Tensor | None, **options: object) -> Any:
    return launch(name, *[tensor for tensor in tensors if tensor is not None], **options)


class _HasForward(Protocol[Inputs, Output]):
    def forward(self, *args: Inputs.args, **kwargs: Inputs.kwargs) -> Output: ...


class Module(ModuleCompat):
    """A part of a model. `__init__` declares what it has, as attributes, and `forward` uses them.

    | An attribute that is | Declares | And in `forward` it is |
    |---|---|---|
    | `weight(...)` | Tensors in the checkpoint, and how to load them | The loaded tensor |
    | `cache(...)` | A matrix that is kept between steps | That matrix |
    | A kernel | A kernel, named after the attribute | A function that launches it |
    | A `Module` | All of that module's, stored under the attribute's name | A function |
    | A `Stored` | An optional tensor that the model has no use for | |
    | `if_stored(...)` | One of the above, for checkpoints with a certain bias | That, or None |

    A module holds no tensors itself, so equal layers can be one object, and a model can run a
    layer at a time. A launch skips arguments that are None, and returns the outputs that were
    left out at the end.
    """

    names_kernels: ClassVar[bool] = False
    """Whether the names of its kernels start with its own attribute's, as in `mlp_swiglu`.

    A kernel in the attribute `kernel` then has just the module's name, as `o_proj` does.
    """
    stored_order: ClassVar[Sequence[str]] = ()
    """Names to put first in the layout, whose order decides how synthetic weights are sharded."""
    launch: Launcher
    """In `forward`: the launcher, for its `blank`, `selected`, `added` and `received`."""
    step: Step
    """In `forward`: the tokens that are running, and where they are cached."""

    _stored_name: str | None = None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Launch kernels. It may view and slice tensors, but all arithmetic is in the kernels."""
        raise NotImplementedError

    def __call__(
        self: _HasForward[Inputs, Output], *args: Inputs.args, **kwargs: Inputs.kwargs
    ) -> Output:
        if "launch" not in vars(self):
            raise ZooError(
                f"{type(self).__name__} has no weights to run with: "
                "it must be an attribute of the module that calls it, and not in a list"
            )
        return self.forward(*args, **kwargs)

    def stored_as(self, name: str) -> Self:
        """A copy whose tensors are stored under `name`, in place of its attribute's name."""
        renamed = copy(self)
        renamed._stored_name = name
        return renamed

    def with_quant_config(self, config: QuantConfig, prefix: str) -> Self:
        """A copy for an INT8 checkpoint, whose modules follow what is stored under `prefix`."""
        own = copy(self)
        for name, value in vars(self).items():
            if isinstance(value, IfStored):
                stored = config.stores(joined(prefix, value.name))
                value = value.declared if stored else value.otherwise
            if isinstance(value, Module):
                value = value.with_quant_config(config, value.prefix_within(prefix, name))
            setattr(own, name, value)
        return own

    def _declarations(self) -> Iterator[tuple[str, Any]]:
        for name, value in vars(self).items():
            yield name, value.otherwise if isinstance(value, IfStored) else value

    def prefix_within(self, prefix: str, attribute: str = "") -> str:
        return joined(prefix, attribute if self._stored_name is None else self._stored_name)

    def _label(self, outer: str, attribute: str) -> str:
        return joined(outer, attribute, by="_") if self.names_kernels else outer

    def _walk(
        self, prefix: str = "", key: str = "", label: str = ""
    ) -> Iterator[tuple[Any, str, str, str, str]]:
        """Every attribute at any depth: it, its name, its stored prefix, key and kernel name."""
        for name, value in self._declarations():
            if isinstance(value, Module):
                inner = value.prefix_within(prefix, name)
                yield from value._walk(inner, joined(key, name), value._label(label, name))
            else:
                yield value, name, prefix, joined(key, name), _kernel_name(label, name)

    def layout(self, prefix: str = "") -> dict[str, Stored]:
        """Its tensors in a checkpoint, in the order of their declarations."""
        layout: dict[str, Stored] = {}
        for name, value in self._declarations():
            if isinstance(value, Module):
                merge_layout(layout, value.layout(value.prefix_within(prefix, name)))
            elif isinstance(value, Weight):
                merge_layout(layout, value.layout(prefix, name))
            elif isinstance(value, Stored):
                merge_layout(layout, {joined(prefix, name): value})
        starts = [f"{joined(prefix, first)}." for first in self.stored_order]
        return {n: s for start in starts for n, s in layout.items() if n.startswith(start)} | layout

    def weights(self, checkpoint: Checkpoint, prefix: str = "") -> Tensors:
        """Its loaded weights, each under the path of its attribute."""
        weights: Tensors = {}
        for value, name, within, key, _ in self._walk(prefix):
            if isinstance(value, Weight):
                weights |= value.load(checkpoint, within, name, key)
        return weights

    def caches(self) -> dict[str, Cache]:
        """Its caches, each under the path of its attribute."""
        return {key: value for value, _, _, key, _ in self._walk() if isinstance(value, Cache)}

    def kernels(self, names: KernelNames | None = None) -> dict[str, Kernel]:
        """Its kernels by name. `names` holds those of the rest of the model."""
        names = KernelNames() if names is None else names
        found = ((wanted, value) for value, *_, wanted in self._walk() if is_kernel(value))
        return {names.name_of(wanted, kernel): kernel for wanted, kernel in found}

    def bind(
        self,
        launch: Launcher,
        weights: Tensors,
        caches: Tensors,
        step: Step | None = None,
        names: KernelNames | None = None,
    ) -> Self:
        """A copy that can be called, with each declaration replaced by what it stands for."""
        known = KernelNames(self.kernels()) if names is None else names

        def bound(module: Module, path: str, label: str) -> Any:
            declared = dict(module._declarations())
            attributes = {**declared, "launch": launch, "step": step}
            for name, value in declared.items():
                if isinstance(value, Module):
                    attributes[name] = bound(value, joined(path, name), value._label(label, name))
                elif isinstance(value, Weight):
                    attributes[name] = value.among(weights, joined(path, name))
                elif isinstance(value, Cache):
                    attributes[name] = caches[joined(path, name)]
                elif is_kernel(value):
                    own = known.name_of(_kernel_name(label, name), value)
                    attributes[name] = partial(_launch, launch, own)
            result = object.__new__(type(module))
            vars(result).update(attributes)
            return result

        result: Self = bound(self, "", "")
        return result


class InlineModule(Module):
    """A part of a layer whose tensors are stored under the names of its parent module."""

    _stored_name = ""


class ModuleList(InlineModule, Generic[Declared]):
    """Any number of declarations. It iterates over what they are in `forward`."""

    def __init__(self, declarations: Iterable[Declared]) -> None:
        vars(self).update((str(n), declared) for n, declared in enumerate(declarations))

    def __iter__(self) -> Iterator[Declared]:
        return (value for name, value in vars(self).items() if name.isdigit())


def _kernel_name(label: str, attribute: str) -> str:
    return label if label and attribute == "kernel" else joined(label, attribute, by="_")


def merge_layout(layout: dict[str, Stored], more: Mapping[str, Stored]) -> None:
    """Several weights may come from one stored tensor, if they agree on what it is."""
    for name, stored in more.items():
        if layout.setdefault(name, stored) != stored:
            raise ZooError(f"tensor {name} is declared twice, as {layout[name]} and as {stored}")
