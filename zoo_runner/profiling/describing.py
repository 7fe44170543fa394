"""`zoo info`: a model's sizes, from its config alone."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from zoo_ascend.graph.call import signature_of
from zoo_core.errors import ZooError
from zoo_core.host.arguments import whole_number
from zoo_core.plugin.layout import stored_elements
from zoo_core.plugin.step import PAGE_SIZE, pages_for
from zoo_runner.engine.memory import PYPTO_BYTES
from zoo_runner.execution.build import MOST_RANKS, Build
from zoo_runner.execution.dry_run import dry_network
from zoo_runner.execution.network import Network
from zoo_runner.execution.source import Source

_PLANNED_TOKENS = 32_768
_MOST_SEQUENCES = 2**20


@dataclass(frozen=True)
class Assumed:
    """What the cards must hold, and how large they are."""

    context: int
    sequences: int
    card_bytes: int
    usable_share: float = 0.9  # the rest is for activations and CANN
    workspace_bytes: int = PYPTO_BYTES  # of the usable share, for PyPTO's workspace and metadata

    @property
    def usable_bytes(self) -> float:
        return self.usable_share * self.card_bytes - self.workspace_bytes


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


@dataclass(frozen=True)
class _Rank:
    """What the first rank holds, which is the most."""

    weight_bytes: int
    sequence_bytes: int

    @classmethod
    def of(cls, network: Network, assumed: Assumed) -> "_Rank":
        return cls(network.model_bytes(), network.cache_bytes(pages_for(assumed.context), 1))

    def room(self, assumed: Assumed) -> int:
        return int(max(0, assumed.usable_bytes - self.weight_bytes) // max(1, self.sequence_bytes))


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
    own, groups = _Rank.of(network, assumed), build.data_parallel_size
    one_group = replace(build, tensor_parallel_size=build.world_size, data_parallel_size=1)

    def first_rank(split: Build) -> _Rank | None:
        try:
            return own if split == build else _Rank.of(dry_network(source, split), assumed)
        except ZooError:  # it does not divide the model
            return None

    undivided = first_rank(one_group)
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
        weight_bytes=own.weight_bytes,
        cache_bytes_per_token=network.cache_bytes(1, 0) // PAGE_SIZE,
        cache_bytes_per_sequence=network.cache_bytes(0, 1),
        assumed=assumed,
        cards=_fewest_cards(first_rank, build, assumed),
        room=groups * own.room(assumed),
        room_in_one_group=undivided.room(assumed) if undivided else None,
        hidden_size=network.config.hidden_size,
        vocabulary=network.config.vocab_size,
        context_limit=network.config.context_limit,
        layers={kind: len(numbers) for kind, numbers in network.layers_by_kind().items()},
        kernels=list(network.launch.kernels),
        kernel_sources={name: signature_of(k).source for name, k in network.launch.kernels.items()},
    )


def _fewest_cards(
    first_rank: Callable[[Build], _Rank | None], build: Build, assumed: Assumed
) -> int | None:
    ranks, groups = 1, build.data_parallel_size
    while assumed.usable_bytes > 0 and ranks * groups <= MOST_RANKS:
        if (rank := first_rank(replace(build, tensor_parallel_size=ranks))) is None:
            ranks += 1
            continue
        needed = rank.weight_bytes + math.ceil(assumed.sequences / groups) * rank.sequence_bytes
        if needed <= assumed.usable_bytes:
            return ranks * groups
        ranks = math.ceil(ranks * needed / assumed.usable_bytes)  # no fewer could do
    return None
