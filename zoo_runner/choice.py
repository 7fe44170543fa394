"""What every command starts with: which model, built how, and on which platform."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from zoo_ascend.platforms import Platform, select_platform
from zoo_core.errors import ZooError
from zoo_core.plugin.quantization import is_int8
from zoo_runner.engine.parallel import follow_if_launched
from zoo_runner.execution.build import Build
from zoo_runner.execution.kernels import with_overrides
from zoo_runner.execution.network import Network
from zoo_runner.execution.source import PathOrName, Source, resolve


def choose(
    model: PathOrName,
    weights: PathOrName | None = None,
    *,
    revision: str | None = None,
    plugin: str | None = None,
    platform: str = "emu",
    device: int | None = None,
    override: str | Sequence[str] | None = None,
    published_weights: bool = False,
    runs: bool = False,
    **build_options: Any,
) -> tuple[Source, Build, Platform]:
    """Checks the cheap options first, since finding the model may need the hub.

    `runs` says that the model will run: under torchrun, all ranks but the first then follow it,
    and never return. `published_weights` gives a bare name its weights from the hub.
    """
    build = Build(**build_options)
    overrides = [override] if isinstance(override, str) else list(override or ())
    if runs and overrides and build.world_size > 1:
        raise ZooError("--override reaches only this process, so it needs one rank")
    if runs:
        follow_if_launched(build.world_size)
    target = select_platform(platform, device)
    source = resolve(
        model, weights, revision, plugin_name=plugin, published_weights=published_weights
    )
    if is_int8(source.config):  # it needs no flag
        build = replace(build, quantization="w8a8")
    if overrides:
        kernels = Network(source.plugin, source.config, build, target).launch.kernels
        source = replace(source, plugin=with_overrides(source.plugin, overrides, kernels))
    return source, build, target
