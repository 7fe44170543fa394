"""`zoo info`: a model's sizes, from its config alone."""

from dataclasses import dataclass

from zoo_core.analysis.launches import dry_network
from zoo_core.checkpoint.layout import stored_elements
from zoo_core.source import Source
from zoo_core.step import PAGE_SIZE


@dataclass(frozen=True)
class Description:
    name: str
    plugin: str
    model_type: str | None
    repository: str | None
    dtype: str
    parameters: int
    weight_bytes: int
    cache_bytes_per_token: int
    cache_bytes_per_sequence: int
    hidden_size: int
    vocabulary: int
    context_limit: int
    layers: dict[str, int]
    kernels: list[str]


def describe(source: Source, dtype: str) -> Description:
    network = dry_network(source, dtype)
    parameters = stored_elements(network.layout)
    return Description(
        name=source.name,
        plugin=source.plugin.distribution,
        model_type=source.config.get("model_type"),
        repository=source.named.repository if source.named else None,
        dtype=dtype,
        parameters=parameters,
        weight_bytes=parameters * network.spec.dtype.itemsize,
        cache_bytes_per_token=network.cache_bytes(1, 0) // PAGE_SIZE,
        cache_bytes_per_sequence=network.cache_bytes(0, 1),
        hidden_size=network.config.hidden_size,
        vocabulary=network.config.vocab_size,
        context_limit=network.config.context_limit,
        layers={kind: len(numbers) for kind, numbers in network.layers_by_kind().items()},
        kernels=list(network.launch.kernels),
    )
