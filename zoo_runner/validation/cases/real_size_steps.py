"""Steps at a model's real sizes that need no checkpoint and no prefill.

Weights, caches and inputs are random. That is enough to hold a kernel to its naive version, and it
makes a late position as cheap to reach as an early one.
"""

import math
import random
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import count, islice

import torch
from torch import Tensor

from zoo_core.plugin.layout import Layout, Part
from zoo_core.plugin.step import PAGE_SIZE, Chunk, Step, Tensors, pages_for
from zoo_runner.checkpoint.reader import ShapesOnly
from zoo_runner.engine.scheduler import STEP_TOKENS
from zoo_runner.execution.network import Network
from zoo_runner.validation.cases.case import Target

StepShape = Sequence[tuple[int, int]]
"""Each chunk's number of tokens, and the context at its end."""

_FAR, _LONG = 33_000, 2200  # past INT16's range; three of the widest tiles of keys
# A kernel is checked in the first step that launches it, so long contexts and many rows come first.
STEPS: list[StepShape] = [
    [(1, _FAR), (2, _FAR), (9, 140), (1, 5)],
    [(1, _LONG), (3, _LONG), (130, 600), (3, 3), (1, 700), (1, 5)],
    [(1, _LONG), (3, _LONG), (52, 560), (3, 3), (1, 700), (1, 5)],
    [(1, _LONG), (2, 600), (1, 5)],
    [(1, _LONG), (1, 5)],
    [(1, _LONG)],
    [(1, 5)],
    [(5, 5), (1, 9)],
    [(STEP_TOKENS - 1, STEP_TOKENS - 1), (1, 700)],
]
_OWN_PAGES, _SLOTS = 16, 6
_HEAD_ROWS = 65  # the fewest that take the tallest tile, since the head is the largest matrix
_PERIOD = 1_000_003  # a prime, so that no two rows of a matrix or a cache are equal
_WEIGHT_STD, _CODE_STD = 0.02, 3.0
_SHIFT, _SHIFTS = 256, 1024  # elements between two weights' starts, which keeps them aligned
# Rows are much alike, and token ids few, so that a handful of experts gets them all.
_ROW_NOISE, _TOKEN_IDS = 0.25, 3


def chunks_of(shape: StepShape, context_limit: int) -> list[Chunk]:
    """The chunks read the same cached pages, each in its own order, and write their own."""
    ends = [min(end, context_limit) for _, end in shape]
    shared = pages_for(max(ends))
    own, order, chunks = count(shared), random.Random(0), []
    for number, ((tokens, _), end) in enumerate(zip(shape, ends, strict=True)):
        start = max(0, end - tokens)
        pages = order.sample(range(shared), start // PAGE_SIZE)
        pages += islice(own, pages_for(end) - len(pages))
        ids = [position % _TOKEN_IDS for position in range(start, end)]
        chunks.append(Chunk(ids, start, pages, len(shape) - 1 - number))
    return chunks


def targets_of(network: Network) -> Iterator[Target]:
    """Each part of a forward pass, with one layer of each kind."""
    yield Target(None, "embedding")
    for layer in network.one_of_each_kind(network.all_layers):
        yield from (Target(layer, stage) for stage in network.runner.stages(layer))
    if network.spec.drafting:
        yield Target(None, "draft input")
    yield Target(None, "head")


class _RandomVectors(ShapesOnly):
    """Vectors have values, because a norm's weight or a decay rate needs its usual size."""

    def __init__(self, layout: Layout, generator: torch.Generator) -> None:
        super().__init__(layout)
        self._stored, self._generator = layout, generator

    def read(self, name: str, dtype: torch.dtype) -> Tensor:
        stored = self._stored[name]
        if len(stored.shape) != 1 or stored.ids_below is not None:
            return super().read(name, dtype)
        values = torch.randn(stored.shape, generator=self._generator)
        return (stored.mean + stored.std * values).to(dtype)


class RandomModel:
    """Runs any part of a network alone. On a dry platform, it has shapes and no values."""

    def __init__(self, network: Network, row_shape: Sequence[int], seed: int) -> None:
        """`row_shape` is that of one token's residual stream."""
        self.network, self.row_shape = network, row_shape
        self._generator = torch.Generator().manual_seed(seed)
        self._weights: dict[Part, Tensors] = {}
        self._pools: dict[torch.dtype, Tensor] = {}
        self._shifts = count()

    def run(self, target: Target, step: Step) -> None:
        network, runner, layer = self.network, self.network.runner, target.layer
        hidden = self._hidden(sum(len(chunk.token_ids) for chunk in step.chunks))
        if layer is not None:
            # Every step gets the same caches, since a kernel may be compiled for their height.
            pages = pages_for(min(_FAR, network.config.context_limit)) + _OWN_PAGES
            caches = network.new_caches(layer, pages, max(_SLOTS, len(step.chunks)))
            for cache in caches.values():
                if cache.is_floating_point() and not cache.is_meta:
                    self._fill(cache, std=1.0)
            runner.stages(layer)[target.stage](hidden, self._weights_of(layer), caches, step)
        elif target.stage == "embedding":
            runner.embed(self._weights_of("embedding"), step)
        elif target.stage == "head":
            logits = runner.logits(hidden[:_HEAD_ROWS], self._weights_of("head"))
            runner.pick(logits, runner.config.vocab_size)
        else:
            runner.draft_input(hidden, self._weights_of("draft"), step)

    def _hidden(self, rows: int) -> Tensor:
        if self.network.platform.is_dry:
            return torch.empty(rows, *self.row_shape, device="meta")
        draw = partial(torch.randn, generator=self._generator)
        rows_alike = draw(1, *self.row_shape) + _ROW_NOISE * draw(rows, *self.row_shape)
        return self.network.platform.place(rows_alike)

    def _weights_of(self, part: Part) -> Tensors:
        network = self.network
        if part in self._weights:
            return self._weights[part]
        if network.platform.is_dry:
            return self._weights.setdefault(part, network.weights(ShapesOnly(network.layout), part))
        load = partial(network.plugin.call, "load_weights", spec=network.spec, part=part)
        try:
            loaded = load(checkpoint=_RandomVectors(network.layout, self._generator))
        except RuntimeError:  # it folds a vector into a matrix, which has no values yet
            loaded = load(checkpoint=ShapesOnly(network.layout))
        self._weights = {part: {name: self._with_values(v) for name, v in loaded.items()}}
        return self._weights[part]

    def _with_values(self, weight: object) -> object:
        """All matrices overlap in one pool, so that a layer of experts takes little memory."""
        if not isinstance(weight, Tensor):
            return weight
        if not weight.is_meta:
            return self.network.platform.place(weight)
        size, dtype = weight.numel() + _SHIFT * _SHIFTS, weight.dtype
        if dtype not in self._pools or len(self._pools[dtype]) < size:
            self._pools[dtype] = pool = self.network.platform.empty([size], dtype)
            self._fill(pool, _WEIGHT_STD if dtype.is_floating_point else _CODE_STD)
        first = next(self._shifts) % _SHIFTS * _SHIFT
        return self._pools[dtype][first : first + weight.numel()].view(weight.shape)

    def _fill(self, tensor: Tensor, std: float) -> None:
        values = torch.randn(min(_PERIOD, math.prod(tensor.shape)), generator=self._generator)
        period = self.network.platform.place((values * std).to(tensor.dtype))
        for piece in torch.split(tensor.view(-1), _PERIOD):
            piece.copy_(period[: len(piece)])
