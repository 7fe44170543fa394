"""transformers' gpt-oss. Its own function unpacks MXFP4, an expert at a time."""

from collections.abc import Sequence
from pathlib import Path

from torch import Tensor
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from zoo_core import reference as ref


def reference(
    folder: Path, sequences: Sequence[Sequence[int]], layers: int, int8: bool
) -> ref.Reference:
    def read(name: str, expert: int) -> Tensor:
        if name in tensors:
            return tensors.stored(name)[expert]
        packed = (tensors.stored(f"{name}_{part}")[expert, None] for part in ("blocks", "scales"))
        unpacked: Tensor = convert_moe_packed_tensors(*packed)
        return unpacked[0]

    tensors, log = ref.StoredTensors(folder), ref.SelectionLog()
    model, rounds = ref.streamed_model(tensors, layers, int8), int8 and not tensors.is_int8
    for n, layer in enumerate(model.model.layers):
        ref.stream_fused_experts(layer.mlp.experts, f"model.layers.{n}.mlp.experts", read, rounds)
        log.watch_softmax_router(n, layer.mlp.router)
    return ref.pre_norm_reference(model, sequences, log)
