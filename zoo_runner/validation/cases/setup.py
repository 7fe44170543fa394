"""Settle and check everything about a run before either side starts."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from zoo_core.errors import ZooError
from zoo_core.host.arguments import whole_number
from zoo_core.host.cache import scratch_dir
from zoo_core.host.disk_cache import cached
from zoo_core.host.tokens import random_tokens
from zoo_core.plugin.config import flattened
from zoo_runner.checkpoint.synthetic import SYNTHETIC_VERSION, write_synthetic
from zoo_runner.checkpoint.tokenizer import Tokenizer, has_tokenizer
from zoo_runner.engine.parallel import new_network
from zoo_runner.execution.kernels import with_tiles
from zoo_runner.execution.network import Network
from zoo_runner.execution.source import Source
from zoo_runner.validation.cases import stress, twin, workload
from zoo_runner.validation.cases.case import Case, Target
from zoo_runner.validation.cases.memory_estimate import require_room
from zoo_runner.validation.cases.plan import MODEL, Plan
from zoo_runner.validation.cases.settings import BatchShape, Settings
from zoo_runner.validation.cases.shape_sweep import ShapeSweep
from zoo_runner.validation.expected.architecture import architecture_of

# The prompt passes attention's first tile of keys, so that its softmax is carried.
USUAL_SHAPE = BatchShape(3, 520, 4)
_SHORT_PROMPT = 36
# A threshold can count compressed keys, each of which stands for several tokens.
_PAST_A_THRESHOLD = 64
_TWIN_SHARD_TENSORS = 32  # a shard's header is read again for each of its tensors


def reduced_network(source: Source, model: Network, settings: Settings) -> tuple[Network, int]:
    """The network to validate, and how many of its layers. Only a listed name's is reduced."""
    depth = len(model.layers)
    layers = depth if settings.layers is None else whole_number("layers", settings.layers, 1, depth)
    if source.weights is not None or not source.named:
        return model, layers
    reduced = {**flattened(source.config), **source.named.reductions}
    reduced = twin.with_depth(reduced, settings.layers or twin.depth_of(reduced) or layers)
    network = new_network(source.plugin, reduced, settings.build, model.platform)
    return network, len(network.layers)


def short_shape(source: Source) -> BatchShape:
    """For synthetic weights at the published widths, where the twins do the long work.

    The prompt passes each threshold that a reduction lowers, since a twin has too few heads to
    show every fault in a choice of keys.
    """
    lowered = twin.thresholds(source.named.reductions if source.named else {}).values()
    return BatchShape(2, max((n + _PAST_A_THRESHOLD for n in lowered), default=_SHORT_PROMPT), 1)


@contextmanager
def model_case(
    source: Source, network: Network, layers: int, shape: BatchShape, settings: Settings
) -> Iterator[Case]:
    """The model itself, with the user's weights or with synthetic ones."""
    prompts = workload.ragged_lengths(shape.batch, shape.prompt_len)
    lengths, seed = [length + shape.decode_steps for length in prompts], settings.seed
    only, vocabulary = _target(settings.only, network, layers), network.config.vocab_size
    require_room(network, layers, lengths)
    with weights_folder(source, network, MODEL, seed) as (folder, key), closing(network):
        checkpoint = network.open(folder, streaming=True)
        texts = (
            workload.text_tokens(lengths, Tokenizer(folder), vocabulary, seed)
            if has_tokenizer(folder)
            else random_tokens(lengths, vocabulary, seed)
        )
        work = workload.prefill_then_decode(texts, shape.decode_steps, seed)
        yield Case(MODEL, network, layers, folder, checkpoint, work, only, key)


def twin_network(source: Source, model: Network, plan: Plan) -> Network:
    build = replace(model.build, **plan.build)
    plugin = with_tiles(model.plugin, twin.SmallBlocks()) if plan.small_blocks else model.plugin
    make = partial(new_network, plugin, build=build, platform=model.platform)

    def depth(network: Network) -> int:
        return max(
            ShapeSweep(network).layers_needed(_layer_kinds(network, plan)), plan.least_layers
        )

    stored_types = "quantization" not in plan.build
    return twin.twin_network(source, model, make, depth, stored_types, plan.distinct_sizes)


@contextmanager
def twin_case(source: Source, network: Network, plan: Plan, settings: Settings) -> Iterator[Case]:
    config, layers, sweep = network.config, len(network.layers), ShapeSweep(network)
    only = _target(settings.only, network, layers)
    context = min(plan.context or sweep.context_needed(), config.context_limit)
    windows = twin.thresholds(network.spec.config).values()
    work = plan.workload(context, config.vocab_size, settings.seed, windows)
    require_room(network, layers, [len(text) for text in work.texts])
    with weights_folder(source, network, plan, settings.seed) as (folder, key), closing(network):
        unlike = sweep.layers_that_differ_unseen(_layer_kinds(network, plan))
        yield Case(plan, network, layers, folder, network.open(folder), work, only, key, unlike)


def _layer_kinds(network: Network, plan: Plan) -> Sequence[tuple[str, ...]]:
    return architecture_of(network.spec.config).layers if plan.every_layer_kind else ()


def _target(text: str | None, network: Network, layers: int) -> Target | None:
    if text is None:
        return None
    number, _, stage = text.partition(":")
    numbers = [*range(layers), *network.all_layers[len(network.layers) :]]
    if number not in map(str, numbers):
        raise ZooError(
            f"--only takes LAYER:STAGE with a layer from 0 to {numbers[-1]}, not {text!r}"
        )
    if stage not in (stages := network.runner.stages(int(number))):
        raise ZooError(f"layer {number} has the stages {', '.join(stages)}, not {stage!r}")
    return Target(int(number), stage)


@contextmanager
def weights_folder(
    source: Source, network: Network, plan: Plan, seed: int
) -> Iterator[tuple[Path, object]]:
    """The folder, and the key that it is cached under, if it is.

    Synthetic weights are on disk too, so that both sides' loaders are part of what is validated.
    """
    layout = stress.stress_weights(network.layout) if plan.stress_weights else network.layout
    shard_tensors = _TWIN_SHARD_TENSORS if plan.twin else None
    recipe = dict(network.spec.config), dict(layout), seed, network.config.fp8_block, shard_tensors

    def write(folder: Path) -> None:
        write_synthetic(folder, *recipe)
        if plan.twin:
            stress.vary_row_scales(folder, network.spec.config)

    if source.weights is None:
        key = SYNTHETIC_VERSION, *recipe, plan.twin and stress.ROW_SCALE_STD
        with cached(key, write) as folder:
            yield folder, key
    elif plan.twin:
        with scratch_dir() as folder:
            write(folder)
            yield folder, None
    else:
        yield source.folder(layout), None
