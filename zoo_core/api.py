"""The Python interface: `zoo_core.load`, `validate` and `launch`."""

from pathlib import Path

from zoo_core.checkpoint.layout import stored_elements
from zoo_core.engine.model import Model
from zoo_core.graph.call import Kernel
from zoo_core.network import Network
from zoo_core.platforms import select_platform
from zoo_core.resources import require_memory
from zoo_core.source import PathOrName, resolve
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
) -> Model:
    """A listed name, a checkpoint folder or a hub id. A bare name downloads its weights."""
    target = select_platform(platform, device)
    source = resolve(name_or_path, weights, revision, published_weights=True)
    network = Network(source.plugin, source.config, dtype, target, speculative)
    if target.device.type == "cpu":
        weights_bytes = stored_elements(network.layout) * network.spec.dtype.itemsize
        require_memory(weights_bytes, f"holding {source.name} in {dtype}")
    return Model(network, source.folder())


def validate(
    name_or_path: PathOrName,
    weights: PathOrName | None = None,
    platform: str = "auto",
    dtype: str = "bfloat16",
    *,
    revision: str | None = None,
    device: int | None = None,
    layers: int | None = None,
    batch: int | None = None,
    prompt_len: int | None = None,
    decode_steps: int | None = None,
    seed: int = 0,
    speculative: str | None = None,
    only: str | None = None,
    save_data: PathOrName | None = None,
    golden_data: PathOrName | None = None,
) -> Report:
    """Compare the kernels with transformers. A bare name uses synthetic weights.

    A failed comparison is a report whose verdict is "fail", not an exception.
    """
    target = select_platform(platform, device)
    settings = Settings(
        dtype,
        layers,
        batch,
        prompt_len,
        decode_steps,
        seed,
        speculative,
        only,
        _path(save_data),
        _path(golden_data),
    )
    return run_validation(resolve(name_or_path, weights, revision), target, settings)


def _path(path: PathOrName | None) -> Path | None:
    return None if path is None else Path(path).expanduser()


def launch(
    kernel: Kernel, *args: object, platform: str = "auto", checks: bool = False, **kwargs: object
) -> None:
    """Run any `@pypto.frontend.jit` kernel on torch tensors. It writes its outputs in place.

    With `checks`, `emu` refuses what a validation would: see docs/platforms.md.
    """
    target = select_platform(platform)
    target.checked = checks
    target.launch(kernel, *args, **kwargs)
