"""transformers' Llama, which the kernels are compared with."""

from collections.abc import Sequence
from pathlib import Path

from zoo_core.reference import Reference, StoredTensors, pre_norm_reference, streamed_model


def reference(
    folder: Path, sequences: Sequence[Sequence[int]], layers: int, int8: bool
) -> Reference:
    return pre_norm_reference(streamed_model(StoredTensors(folder), layers, int8), sequences)
