"""How much of a quantised model is really quantised. Both sides can leave a matrix in float."""

import torch

from zoo_runner.checkpoint.reader import ShapesOnly
from zoo_runner.execution.network import Network


def int8_share(network: Network) -> float | None:
    """Of the elements of the layers' matrices. None if the model is not quantised."""
    if not network.spec.int8:
        return None
    shapes, codes, total = ShapesOnly(network.layout), 0, 0
    for layers in network.layers_by_kind().values():
        loaded = network.plugin.call(
            "load_weights", spec=network.spec, checkpoint=shapes, part=layers[0]
        )
        for weight in filter(torch.is_tensor, loaded.values()):
            if weight.is_meta and weight.squeeze().dim() > 1:
                total += len(layers) * weight.numel()
                codes += len(layers) * weight.numel() * (weight.dtype == torch.int8)
    return codes / max(total, 1)
