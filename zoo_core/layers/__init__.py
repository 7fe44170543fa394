"""`Module`, and the layers that join ops with weights. They follow the `Spec` that they are given,
so a model made of them runs in either dtype, in W8A8 and across ranks.
"""

from zoo_core.layers.attention import Attention, Heads, PagedAttention, QKRope, QKVLinear
from zoo_core.layers.convolution import CausalConv1d
from zoo_core.layers.declarations import cache, if_stored, weight
from zoo_core.layers.decoder import Decoder, Layer, PreNormLayer
from zoo_core.layers.expert_storage import FusedExperts
from zoo_core.layers.experts import RoutedExperts
from zoo_core.layers.linear import ColumnParallelLinear, Linear, RowParallelLinear
from zoo_core.layers.mlp import GatedMLP, SwiGLU
from zoo_core.layers.module import Module
from zoo_core.layers.mtp import MTPInput
from zoo_core.layers.norm import LayerNorm, PostRMSNorm, RMSNorm
from zoo_core.layers.quant_methods import Matrix, QuantMethod, W8A8Dynamic, W8A8OnLoad, W8A8Static
from zoo_core.layers.routing import Router, SoftmaxRouter
from zoo_core.layers.selection import TopKeys
from zoo_core.layers.vocabulary import Embedding, Head

__all__ = [
    "Attention",
    "CausalConv1d",
    "ColumnParallelLinear",
    "Decoder",
    "Embedding",
    "FusedExperts",
    "GatedMLP",
    "Head",
    "Heads",
    "Layer",
    "LayerNorm",
    "Linear",
    "MTPInput",
    "Matrix",
    "Module",
    "PagedAttention",
    "PostRMSNorm",
    "PreNormLayer",
    "QKRope",
    "QKVLinear",
    "QuantMethod",
    "RMSNorm",
    "RoutedExperts",
    "Router",
    "RowParallelLinear",
    "SoftmaxRouter",
    "SwiGLU",
    "TopKeys",
    "W8A8Dynamic",
    "W8A8OnLoad",
    "W8A8Static",
    "cache",
    "if_stored",
    "weight",
]
