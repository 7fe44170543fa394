"""`zoo info`: a model's sizes, from its config alone."""

from dataclasses import dataclass

from zoo_ascend.graph.call import signature_of
from zoo_core.host.arguments import whole_number
from zoo_core.plugin.layout import stored_elements
from zoo_core.plugin.step import PAGE_SIZE
from zoo_runner.engine.memory import PLANNED_TOKENS, PYPTO_BYTES, USABLE_SHARE
from zoo_runner.execution.build import Build
from zoo_runner.execution.dry_run import dry_network
from zoo_runner.execution.source import Source
from zoo_runner.profiling.layouts import Layouts

_MOST_SEQUENCES = 2**20


@dataclass(frozen=True)
class Assumed:
    """What the cards must hold, and how large they are."""

    context: int
    sequences: int
    card_bytes: int
    usable_share: float = USABLE_SHARE
    workspace_bytes: int = PYPTO_BYTES  # of the usable share, for PyPTO's workspace and metadata


@dataclass(frozen=True)
class Description:
    name: str
    plugin: str
    model_type: str | None
    repository: str | None
    dtype: str
    quantization: str | None
    tensor_parallel_size: int
    data_parallel_size: int
    parameters: int
    weight_bytes: int
    """As the caches' sizes, for one rank: the first, which also holds the embedding and head."""
    cache_bytes_per_token: int
    cache_bytes_per_sequence: int
    assumed: Assumed
    cards: int | None
    """The fewest that hold the model and the sequences in these groups, or None if none do."""
    room: int
    """How many sequences of the assumed context a server can run at once, on this build's cards."""
    room_in_one_group: int | None
    """The same with those cards all in tensor parallelism, if that divides the model."""
    hidden_size: int
    vocabulary: int
    context_limit: int
    layers: dict[str, int]
    kernels: list[str]
    kernel_sources: dict[str, str]
    """Where each of `kernels` is written, as FILE:LINE."""


def describe(
    source: Source,
    build: Build,
    context: int | None = None,
    sequences: int = 1,
    card_gb: float = 64,
) -> Description:
    network = dry_network(source, build)
    layouts, limit = Layouts(source, build, card_gb), network.config.context_limit
    assumed = Assumed(
        min(PLANNED_TOKENS, limit)
        if context is None
        else whole_number("--context", context, 1, limit),
        whole_number("--sequences", sequences, 1, _MOST_SEQUENCES),
        layouts.card_bytes,
    )
    room, groups = layouts.room(build), build.data_parallel_size
    return Description(
        name=source.name,
        plugin=source.plugin.distribution,
        model_type=source.config.get("model_type"),
        repository=source.named.repository if source.named else None,
        dtype=build.dtype,
        quantization=build.quantization,
        tensor_parallel_size=build.tensor_parallel_size,
        data_parallel_size=build.data_parallel_size,
        parameters=stored_elements(network.layout),
        weight_bytes=layouts.usable_bytes - room.bytes,
        cache_bytes_per_token=network.cache_bytes(1, 0) // PAGE_SIZE,
        cache_bytes_per_sequence=network.cache_bytes(0, 1),
        assumed=assumed,
        cards=layouts.fewest_cards(groups, assumed.sequences, assumed.context),
        room=groups * room.sequences(assumed.context),
        room_in_one_group=layouts.sequences(build.world_size, 1, assumed.context),
        hidden_size=network.config.hidden_size,
        vocabulary=network.config.vocab_size,
        context_limit=network.config.context_limit,
        layers={kind: len(numbers) for kind, numbers in network.layers_by_kind().items()},
        kernels=list(network.launch.kernels),
        kernel_sources={name: signature_of(k).source for name, k in network.launch.kernels.items()},
    )
