from collections.abc import Sequence
from pathlib import Path

from zoo_core.reference import Reference, StoredTensors, pre_norm_reference, streamed_model


def reference(folder: Path, sequences: Sequence[Sequence[int]], layers: int) -> Reference:
    model = streamed_model(StoredTensors(folder), layers)
    return pre_norm_reference(model, sequences, midway="ln_2")
