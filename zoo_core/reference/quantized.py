"""The reference's own dequantiser: transformers' is wrong where an edge block is partial."""

import torch
from torch import Tensor


def scaled_blocks(values: Tensor, scales: Tensor, block: list[int], first_row: int = 0) -> Tensor:
    """Element (i, j) of a matrix times the scale of the block that it lies in."""
    block_of_row = torch.arange(first_row, first_row + values.shape[0]) // block[0]
    block_of_column = torch.arange(values.shape[1]) // block[1]
    return values.float() * scales.float()[:, block_of_column][block_of_row]
