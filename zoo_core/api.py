"""The Python interface: `zoo_core.load`, `validate` and `launch`."""

from pathlib import Path

from zoo_core.ascend.graph.call import Kernel
from zoo_core.ascend.platforms import Platform, select_platform
from zoo_core.host.resources import require_memory
from zoo_core.runtime.build import Build
from zoo_core.runtime.engine.engine import Engine
from zoo_core.runtime.engine.model import Model
from zoo_core.runtime.parallel import follow_if_launched, new_network, ranks_on_this_host
from zoo_core.runtime.source import PathOrName, Source, resolve
from zoo_core.validation.report import Report
from zoo_core.validation.run import run_validation
from zoo_core.validation.setup import Settings


def load(
    name_or_path: PathOrName,
    weights: PathOrName | None = None,
    platform: str = "auto",
    dtype: str = "bfloat16",
    *,
    revision: str | None = None,
    device: int | None = None,
    speculative: str | None = None,
    quantization: str | None = None,
    tensor_parallel_size: int = 1,
    plugin: str | None = None,
) -> Model:
    """A listed name, a checkpoint folder or a hub id. A bare name downloads its weights."""
    build = Build(dtype, speculative, quantization, tensor_parallel_size)
    follow_if_launched(tensor_parallel_size)
    target = select_platform(platform, device)
    source = resolve(name_or_path, weights, revision, plugin_name=plugin, published_weights=True)
    return Model(start_engine(source, build, target))


def start_engine(source: Source, build: Build, platform: Platform) -> Engine:
    network = new_network(source.plugin, source.config, build, platform)
    if platform.device.type == "cpu":
        size = network.model_bytes() * ranks_on_this_host(build.tensor_parallel_size)
        require_memory(size, f"holding {source.name} in {build.quantization or build.dtype}")
    try:
        return Engine(network, source.folder())
    except BaseException:
        network.close()
        raise


def validate(
    name_or_path: PathOrName,
    weights: PathOrName | None = None,
    platform: str = "auto",
    dtype: str = "bfloat16",
    *,
    revision: str | None = None,
    device: int | None = None,
    speculative: str | None = None,
    quantization: str | None = None,
    tensor_parallel_size: int = 1,
    plugin: str | None = None,
    layers: int | None = None,
    batch: int | None = None,
    prompt_len: int | None = None,
    decode_steps: int | None = None,
    seed: int = 0,
    only: str | None = None,
    save_data: PathOrName | None = None,
    golden_data: PathOrName | None = None,
    twin: str | None = None,
) -> Report:
    """Compare the kernels with transformers. A bare name uses synthetic weights.

    A failed comparison is a report whose verdict is "fail", not an exception.
    """
    build = Build(dtype, speculative, quantization, tensor_parallel_size)
    follow_if_launched(tensor_parallel_size)
    target = select_platform(platform, device)
    sizes = (layers, batch, prompt_len, decode_steps)
    settings = Settings(build, *sizes, seed, only, _path(save_data), _path(golden_data), twin)
    source = resolve(name_or_path, weights, revision, plugin_name=plugin)
    return run_validation(source, target, settings)


def _path(path: PathOrName | None) -> Path | None:
    return None if path is None else Path(path).expanduser()


def launch(
    kernel: Kernel, *args: object, platform: str = "auto", checks: bool = False, **kwargs: object
) -> None:
    """Run any `@pypto.frontend.jit` kernel on torch tensors. It writes its outputs in place.

    With `checks`, `emu` refuses what a validation would: see docs/platforms.md.
    """
    select_platform(platform).launch(kernel, *args, checks=checks, **kwargs)
