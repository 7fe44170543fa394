"""Pointwise functions of a tile, in FP32. PyPTO's own sigmoid raises on a ragged tile."""

import pypto

from zoo_core.ops.tiles import Tile


def _one_plus_exp_minus(x: Tile) -> Tile:
    return pypto.exp(x * -1.0) + 1.0


def sigmoid(x: Tile) -> Tile:
    ones = pypto.full(x.shape, 1.0, pypto.DT_FP32, valid_shape=x.valid_shape)
    return ones / _one_plus_exp_minus(x)


def silu(x: Tile) -> Tile:
    return x / _one_plus_exp_minus(x)


def softplus(x: Tile) -> Tile:
    """Written so that exp cannot overflow."""
    return pypto.maximum(x, 0.0) + pypto.log(_one_plus_exp_minus(pypto.abs(x)))
