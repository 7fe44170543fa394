"""`zoo info`: a model's sizes, from its config alone."""

import math
from dataclasses import dataclass, replace

from zoo_core.ascend.graph.call import signature_of
from zoo_core.errors import ZooError
from zoo_core.plugin.layout import stored_elements
from zoo_core.plugin.step import PAGE_SIZE, pages_for
from zoo_core.profiling.launches import dry_network
from zoo_core.runtime.build import MOST_RANKS, Build
from zoo_core.runtime.network import Network
from zoo_core.runtime.source import Source

_USABLE_CARD_BYTES = 0.9 * 64e9  # the rest is for activations and CANN
_PLANNED_TOKENS = 32_768


@dataclass(frozen=True)
class Description:
    name: str
    plugin: str
    model_type: str | None
    repository: str | None
    dtype: str
    quantization: str | None
    tensor_parallel_size: int
    parameters: int
    weight_bytes: int
    """As the caches' sizes, for one rank: the first, which also holds the embedding and head."""
    cache_bytes_per_token: int
    cache_bytes_per_sequence: int
    cards: int | None
    """The fewest 64 GB cards that hold the model, or None if no split of it fits."""
    hidden_size: int
    vocabulary: int
    context_limit: int
    layers: dict[str, int]
    kernels: list[str]
    kernel_sources: dict[str, str]
    """Where each of `kernels` is written, as FILE:LINE."""


def describe(source: Source, build: Build) -> Description:
    network = dry_network(source, build)
    return Description(
        name=source.name,
        plugin=source.plugin.distribution,
        model_type=source.config.get("model_type"),
        repository=source.named.repository if source.named else None,
        dtype=build.dtype,
        quantization=build.quantization,
        tensor_parallel_size=build.tensor_parallel_size,
        parameters=stored_elements(network.layout),
        weight_bytes=network.model_bytes(),
        cache_bytes_per_token=network.cache_bytes(1, 0) // PAGE_SIZE,
        cache_bytes_per_sequence=network.cache_bytes(0, 1),
        cards=_fewest_cards(source, build),
        hidden_size=network.config.hidden_size,
        vocabulary=network.config.vocab_size,
        context_limit=network.config.context_limit,
        layers={kind: len(numbers) for kind, numbers in network.layers_by_kind().items()},
        kernels=list(network.launch.kernels),
        kernel_sources={name: signature_of(k).source for name, k in network.launch.kernels.items()},
    )


def _fewest_cards(source: Source, build: Build) -> int | None:
    count = 1
    while count <= MOST_RANKS:
        try:
            needed = _card_bytes(dry_network(source, replace(build, tensor_parallel_size=count)))
        except ZooError:  # it does not divide the model
            count += 1
            continue
        if needed <= _USABLE_CARD_BYTES:
            return count
        count = math.ceil(count * needed / _USABLE_CARD_BYTES)  # no fewer could do
    return None


def _card_bytes(network: Network) -> int:
    tokens = min(_PLANNED_TOKENS, network.config.context_limit)
    return network.model_bytes() + network.cache_bytes(pages_for(tokens), 1)
