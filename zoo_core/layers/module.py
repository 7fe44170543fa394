"""`Module`: a part of a model that declares each weight, cache and kernel once."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from zoo_core.errors import ZooError
from zoo_core.plugin import Cache, Checkpoint, Kernel, Launcher, Step, Stored, Tensors
from zoo_core.plugin.kernel import is_kernel
from zoo_core.plugin.quantization import StoredTypes

Prepare = Callable[..., Tensor | tuple[Tensor, ...]]


def joined(*names: str, by: str = ".") -> str:
    return by.join(filter(None, names))


@dataclass(frozen=True)
class Weight:
    """What `weight` declares. A subclass may load in a way of its own."""

    stored: Stored | Mapping[str, Stored]
    dtype: torch.dtype
    prepare: Prepare
    fallback: str | None = None

    def layout(self, prefix: str, attribute: str) -> dict[str, Stored]:
        stored = {attribute: self.stored} if isinstance(self.stored, Stored) else self.stored
        return {joined(prefix, name): tensor for name, tensor in stored.items()}

    def load(self, checkpoint: Checkpoint, names: list[str], key: str) -> Tensors:
        if self.fallback:
            names = [name if name in checkpoint else self.fallback for name in names]
        value = self.prepare(*(checkpoint.read(name, self.dtype) for name in names))
        if isinstance(value, Tensor):
            return {key: value}
        return {f"{key}.{number}": tensor for number, tensor in enumerate(value)}

    def among(self, weights: Tensors, key: str) -> Any:
        """What `forward` sees, out of all that the layer loaded."""
        if key in weights:
            return weights[key]
        parts = [weights[f"{key}.0"]]
        while (name := f"{key}.{len(parts)}") in weights:
            parts.append(weights[name])
        return tuple(parts)


@dataclass(frozen=True)
class CustomWeight(Weight):
    """Its `prepare` takes the checkpoint and the names, and returns tensors or a function."""

    def load(self, checkpoint: Checkpoint, names: list[str], key: str) -> Tensors:
        value = self.prepare(checkpoint, names)
        if callable(value):
            return {key: value}
        return {f"{key}.{number}": tensor for number, tensor in enumerate(value)}


def _for_a_kernel(tensor: Tensor) -> Tensor:
    return tensor[None] if tensor.dim() == 1 else tensor


def weight(
    stored: Stored | Mapping[str, Stored],
    dtype: torch.dtype = torch.float32,
    prepare: Prepare = _for_a_kernel,
    *,
    fallback: str | None = None,
) -> Any:
    """Declare a weight. In `forward`, the attribute is the loaded tensor.

    `stored` is the checkpoint's tensor of the attribute's name, or any number of tensors by their
    names within the module. They are read in `dtype` and passed to `prepare`, which returns what
    the kernels take: a tensor, or a tuple of them. By default a vector becomes a row [1, width].
    `fallback` is the full name of a tensor to read if the checkpoint lacks an optional one.
    """
    return Weight(stored, dtype, prepare, fallback)


class KernelNames(dict[str, Kernel]):
    """A model's kernels by name. Two different kernels never get the same one."""

    def name_of(self, wanted: str, kernel: Kernel) -> str:
        """`wanted` or, if another kernel has that, `wanted_2` and so on."""
        names = (f"{wanted}_{number}" if number > 1 else wanted for number in count(1))
        return next(name for name in names if self.setdefault(name, kernel) is kernel)


def _launch(launch: Launcher, name: str, /, *tensors: Tensor | None, **options: object) -> Any:
    return launch(name, *[tensor for tensor in tensors if tensor is not None], **options)


class Module:
    """A part of a model. `__init__` declares what it has, as attributes, and `forward` uses them.

    | An attribute that is | Declares | And in `forward` it is |
    |---|---|---|
    | `weight(...)` | Tensors in the checkpoint, and how to load them | The loaded tensor |
    | A `Cache` | A matrix that is kept between steps | That matrix |
    | A kernel | A kernel, named after the attribute | A function that launches it |
    | A `Module` | All of that module's, stored under the attribute's name | A function |
    | A `Stored` | An optional tensor that the model has no use for | |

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
    """In `forward`: the launcher, for its `blank`, `selected` and `added`."""
    step: Step
    """In `forward`: the tokens that are running, and where they are cached."""

    _stored_name: str | None = None

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Launch kernels. It may view and slice tensors, but all arithmetic is in the kernels."""
        raise NotImplementedError

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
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

    def typed(self, types: StoredTypes, prefix: str) -> Self:
        """A copy for an INT8 checkpoint, whose modules follow what is stored under `prefix`."""
        own = copy(self)
        for name, value in vars(self).items():
            if isinstance(value, Module):
                setattr(own, name, value.typed(types, value.prefix_within(prefix, name)))
        return own

    def prefix_within(self, prefix: str, attribute: str = "") -> str:
        return joined(prefix, attribute if self._stored_name is None else self._stored_name)

    def _label(self, outer: str, attribute: str) -> str:
        return joined(outer, attribute, by="_") if self.names_kernels else outer

    def _walk(
        self, prefix: str = "", key: str = "", label: str = ""
    ) -> Iterator[tuple[Any, str, str, str, str]]:
        """Every attribute at any depth: it, its name, its stored prefix, key and kernel name."""
        for name, value in vars(self).items():
            if isinstance(value, Module):
                inner = value.prefix_within(prefix, name)
                yield from value._walk(inner, joined(key, name), value._label(label, name))
            else:
                yield value, name, prefix, joined(key, name), _kernel_name(label, name)

    def layout(self, prefix: str = "") -> dict[str, Stored]:
        """Its tensors in a checkpoint, in the order of their declarations."""
        layout: dict[str, Stored] = {}
        for name, value in vars(self).items():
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
                weights |= value.load(checkpoint, [*value.layout(within, name)], key)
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
            attributes = {**vars(module), "launch": launch, "step": step}
            for name, value in vars(module).items():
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


def _kernel_name(label: str, attribute: str) -> str:
    return label if label and attribute == "kernel" else joined(label, attribute, by="_")


def merge_layout(layout: dict[str, Stored], more: Mapping[str, Stored]) -> None:
    """Several weights may come from one stored tensor, if they agree on what it is."""
    for name, stored in more.items():
        if layout.setdefault(name, stored) != stored:
            raise ZooError(f"tensor {name} is declared twice, as {layout[name]} and as {stored}")
