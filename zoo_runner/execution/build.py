"""The options that decide how a model is built, checked once."""

from dataclasses import dataclass

import torch

from zoo_core.discovery.registry import Plugin
from zoo_core.errors import ZooError
from zoo_core.host.arguments import whole_number

DTYPES = {"bfloat16": torch.bfloat16, "float32": torch.float32}
MOST_RANKS = 256


@dataclass(frozen=True)
class Build:
    """A user's options. `Network` joins them with a config, in the `Spec` that a plugin gets."""

    dtype: str = "bfloat16"
    speculative: str | None = None
    quantization: str | None = None
    tensor_parallel_size: int = 1
    data_parallel_size: int = 1

    def __post_init__(self) -> None:
        if self.dtype not in DTYPES:
            raise ZooError(f"unknown dtype {self.dtype!r}: choose {' or '.join(DTYPES)}")
        if self.speculative not in (None, "mtp"):
            raise ZooError(f"unknown speculative method {self.speculative!r}: the only one is mtp")
        if self.quantization not in (None, "w8a8"):
            raise ZooError(f"unknown quantization {self.quantization!r}: the only one is w8a8")
        whole_number("tensor_parallel_size", self.tensor_parallel_size, 1, MOST_RANKS)
        most = MOST_RANKS // self.tensor_parallel_size
        whole_number("data_parallel_size", self.data_parallel_size, 1, most)

    @property
    def world_size(self) -> int:
        """The ranks of all the groups."""
        return self.tensor_parallel_size * self.data_parallel_size

    def require_support(self, plugin: Plugin) -> None:
        asked = {"w8a8": self.quantization, "tensor-parallel": self.tensor_parallel_size > 1}
        for feature, wanted in asked.items():
            if wanted and feature not in plugin.family.supports:
                raise ZooError(f"{plugin.distribution} does not declare support for {feature}")
