"""Which kernel a name stands for: the plugin's or an override, in the tiling for its rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from zoo_core.discovery.registry import Plugin
from zoo_core.errors import ZooError
from zoo_core.plugin.config import Spec
from zoo_core.plugin.kernel import Kernel
from zoo_runner.execution.override import Override
from zoo_runner.execution.tiles import Tiles, tiles_file


@dataclass(frozen=True)
class CustomizedPlugin(Plugin):
    """A plugin with a user's kernels, or with other tilings than those that it ships."""

    overrides: tuple[Override, ...] = ()
    tiles: Tiles | None = None


def _customized(plugin: Plugin) -> CustomizedPlugin:
    return CustomizedPlugin(**vars(plugin))


def with_tiles(plugin: Plugin, tiles: Tiles) -> Plugin:
    return replace(_customized(plugin), tiles=tiles)


def with_overrides(plugin: Plugin, texts: Sequence[str], kernels: Mapping[str, Kernel]) -> Plugin:
    """`kernels` are those of the whole model, since a cut-down one may lack a kernel."""
    overrides = tuple(map(Override, texts))
    for override in overrides:
        if not any(override.matches(name, kernel) for name, kernel in kernels.items()):
            raise ZooError(
                f"--override {override.text}: the model has no kernel or op named "
                f"{override.target!r}. Its kernels are {', '.join(kernels)}"
            )
    return replace(_customized(plugin), overrides=overrides)


def overrides_of(plugin: Plugin) -> list[str]:
    """As they were typed."""
    return [override.text for override in _customized(plugin).overrides]


def kernels_of(plugin: Plugin, spec: Spec) -> tuple[dict[str, Kernel], Tiles]:
    """The model's kernels, with the overrides in place, and the tilings to launch them in."""
    custom = _customized(plugin)

    def chosen(name: str, kernel: Kernel) -> Kernel:
        matching = [override for override in custom.overrides if override.matches(name, kernel)]
        if len(matching) > 1:
            texts = " and ".join(override.text for override in matching)
            raise ZooError(f"--override {texts} both replace kernel {name}")
        return matching[0].variant_of(name, kernel) if matching else kernel

    built = plugin.call("build_kernels", spec=spec)
    kernels = {name: chosen(name, Kernel.of(kernel)) for name, kernel in built.items()}
    return kernels, custom.tiles or Tiles.read(tiles_file(plugin))
