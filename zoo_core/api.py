"""The Python interface: `zoo_core.load`, `validate` and `launch`."""

from zoo_core.engine.model import Model
from zoo_core.graph.call import Kernel
from zoo_core.network import Network
from zoo_core.platforms import select_platform
from zoo_core.source import PathOrName, resolve
from zoo_core.validation.report import Report
from zoo_core.validation.run import Settings, run_validation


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
    return Model(Network(source.plugin, source.config, dtype, target, speculative), source.folder())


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
) -> Report:
    """Compare the kernels with transformers. A bare name uses synthetic weights.

    A failed comparison is a report whose verdict is "fail", not an exception.
    """
    target = select_platform(platform, device)
    settings = Settings(dtype, layers, batch, prompt_len, decode_steps, seed, speculative)
    return run_validation(resolve(name_or_path, weights, revision), target, settings)


def launch(kernel: Kernel, *args: object, platform: str = "auto", **kwargs: object) -> None:
    """Run any `@pypto.frontend.jit` kernel on torch tensors. It writes its outputs in place."""
    select_platform(platform).launch(kernel, *args, **kwargs)
