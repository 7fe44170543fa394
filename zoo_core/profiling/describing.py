"""`zoo info`: a model's sizes, from its config alone."""

import math
from dataclasses import dataclass, replace

from zoo_core.ascend.graph.call import signature_of
from zoo_core.errors import ZooError
from zoo_core.host.arguments import whole_number
from zoo_core.plugin.layout import stored_elements
from zoo_core.plugin.step import PAGE_SIZE, pages_for
from zoo_core.profiling.launches import dry_network
from zoo_core.runtime.build import MOST_RANKS, Build
from zoo_core.runtime.network import Network
from zoo_core.runtime.source import Source

_PLANNED_TOKENS = 32_768
_MOST_SEQUENCES = 2**20


@dataclass(frozen=True)
class Assumed:
    """What the cards must hold, and how large they are."""

    context: int
    sequences: int
    card_bytes: int
    usable_share: float = 0.9  # the rest is for activations and CANN

    @property
    def usable_bytes(self) -> float:
        return self.usable_share * self.card_bytes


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
    """How many sequences of the assumed context fit beside the weights, on this build's cards."""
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
    limit = network.config.context_limit
    if not 1e-9 <= card_gb <= 1e6:  # nor is NaN
        raise ZooError(f"--card-gb must be above 0 and at most 1,000,000, not {card_gb}")
    assumed = Assumed(
        min(_PLANNED_TOKENS, limit)
        if context is None
        else whole_number("--context", context, 1, limit),
        whole_number("--sequences", sequences, 1, _MOST_SEQUENCES),
        round(card_gb * 1e9),
    )
    one_group = _split(source, replace(build, data_parallel_size=1), build.world_size)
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
        weight_bytes=network.model_bytes(),
        cache_bytes_per_token=network.cache_bytes(1, 0) // PAGE_SIZE,
        cache_bytes_per_sequence=network.cache_bytes(0, 1),
        assumed=assumed,
        cards=_fewest_cards(source, build, assumed),
        room=_room(network, assumed),
        room_in_one_group=_room(one_group, assumed) if one_group else None,
        hidden_size=network.config.hidden_size,
        vocabulary=network.config.vocab_size,
        context_limit=network.config.context_limit,
        layers={kind: len(numbers) for kind, numbers in network.layers_by_kind().items()},
        kernels=list(network.launch.kernels),
        kernel_sources={name: signature_of(k).source for name, k in network.launch.kernels.items()},
    )


def _split(source: Source, build: Build, ranks: int) -> Network | None:
    """With so many ranks in each group, if that divides the model."""
    try:
        return dry_network(source, replace(build, tensor_parallel_size=ranks))
    except ZooError:
        return None


def _fewest_cards(source: Source, build: Build, assumed: Assumed) -> int | None:
    ranks, groups = 1, build.data_parallel_size
    while ranks * groups <= MOST_RANKS:
        if (network := _split(source, build, ranks)) is None:
            ranks += 1
            continue
        caches = math.ceil(assumed.sequences / groups) * _sequence_bytes(network, assumed)
        if (needed := network.model_bytes() + caches) <= assumed.usable_bytes:
            return ranks * groups
        ranks = math.ceil(ranks * needed / assumed.usable_bytes)  # no fewer could do
    return None


def _room(network: Network, assumed: Assumed) -> int:
    spare = max(0, assumed.usable_bytes - network.model_bytes())
    return network.build.data_parallel_size * int(spare // _sequence_bytes(network, assumed))


def _sequence_bytes(network: Network, assumed: Assumed) -> int:
    return max(1, network.cache_bytes(pages_for(assumed.context), 1))
