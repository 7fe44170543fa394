"""Put a load through the engine's own scheduler, and note the shape of each step.

A client sends its next request when its last one ends. So the steps do not depend on how long each
takes, and they can be timed afterwards.
"""

import random
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from zoo_core.errors import ZooError
from zoo_core.host.arguments import whole_number
from zoo_core.plugin.step import Chunk
from zoo_runner.engine.batcher import Batcher
from zoo_runner.engine.decoding import Decoding
from zoo_runner.engine.groups import Schedulers
from zoo_runner.engine.memory import CacheSize
from zoo_runner.engine.request import Request
from zoo_runner.engine.sampling import Sampling
from zoo_runner.execution.forward_batch import ForwardBatch
from zoo_runner.execution.network import Network
from zoo_runner.execution.worker import Outputs

MOST_CLIENTS = 4096
_MOST_OUTPUT_TOKENS, _MOST_INPUT_TOKENS = 2**23, 2**28


@dataclass(frozen=True)
class Load:
    """`concurrency` clients send `num_prompts` requests in all. No two prompts share a prefix."""

    concurrency: int
    input_len: int
    output_len: int
    num_prompts: int
    acceptance_rate: float | None = None
    """With drafting, the chance that a draft is right."""

    def __post_init__(self) -> None:
        whole_number("--concurrency", self.concurrency, 1, MOST_CLIENTS)
        whole_number("--input-len", self.input_len, 1)
        whole_number("--output-len", self.output_len, 1)
        whole_number("--num-prompts", self.num_prompts, self.concurrency)
        if not 0 <= (self.acceptance_rate or 0) <= 1:  # nor is NaN
            raise ZooError(f"--acceptance-rate must be from 0 to 1, not {self.acceptance_rate}")

    @property
    def context(self) -> int:
        return self.input_len + self.output_len

    def require_context(self, limit: int) -> None:
        if self.context > limit:
            raise ZooError(
                f"--input-len and --output-len add up to {self.context:,} tokens, "
                f"past the model's context limit of {limit:,}"
            )

    def require_quick(self) -> None:
        for flag, length, most in (
            ("--input-len", self.input_len, _MOST_INPUT_TOKENS),
            ("--output-len", self.output_len, _MOST_OUTPUT_TOKENS),
        ):
            whole_number(f"--num-prompts times {flag}", self.num_prompts * length, 1, most)


class StepShape(NamedTuple):
    """All that a step's time depends on. Padding is included."""

    groups: list[np.ndarray]
    """[chunks, 2] for each data-parallel group: a chunk's tokens, and those cached before it."""
    predicting: int
    """How many rows go through the head."""
    decodes: bool
    """Whether it has no prompt in it, so that it can be replayed."""


@dataclass(frozen=True)
class Schedule:
    """A request's moments are given as the number of steps that had ended by then."""

    steps: list[StepShape]
    sent: np.ndarray
    first_token: np.ndarray
    ended: np.ndarray
    preemptions: int


class _StepRecorder(Batcher):
    """Pads as a card does. Its model always picks token 0, so a wrong draft is token 1."""

    def __init__(self, network: Network, size: CacheSize, acceptance_rate: float) -> None:
        super().__init__(network, None, replay=True, pads=True)
        self.steps: list[StepShape] = []
        self._padding = Chunk([0], 1, [size.pages], size.slots)
        self._acceptance_rate, self._random = acceptance_rate, random.Random(0)

    @property
    def padding(self) -> Chunk:
        return self._padding

    def run(self, batch: ForwardBatch, earlier: Tensor | None = None) -> Outputs:
        rows = len(batch.predicting)
        if batch.sources is None:
            sizes = ([(len(c.token_ids), c.start) for c in own] for own in batch.groups)
            groups = [np.array(own, np.int32) for own in sizes]
            self.steps.append(StepShape(groups, rows, batch.capturable))
            best = torch.zeros(rows)
        else:
            wrong = [self._random.random() >= self._acceptance_rate for _ in range(rows)]
            best = torch.tensor(wrong, dtype=torch.float32)
        return Outputs(torch.empty(0), self.logits(best), best)

    def logits(self, hidden: Tensor) -> Tensor:
        return torch.empty(len(hidden), 1)


def schedule(network: Network, size: CacheSize, load: Load) -> Schedule:
    """Each request must fit in the cache alone."""
    recorder = _StepRecorder(network, size, load.acceptance_rate or 0)
    decoding, scheduler = Decoding(recorder), Schedulers.of(network, size, lambda *_: None)
    sampling = Sampling(max_tokens=load.output_len)
    sent: list[int] = []
    first_token, ended = ([0] * load.num_prompts for _ in range(2))
    numbers: dict[Request, int] = {}
    while numbers or len(sent) < load.num_prompts:
        while len(numbers) < load.concurrency and len(sent) < load.num_prompts:
            request = Request([len(sent)] * load.input_len, sampling, load.context, (), None)
            numbers[request] = len(sent)
            sent.append(len(recorder.steps))
            scheduler.add(request)
        decoding.run(chunks := scheduler.plan())
        scheduler.settle(chunks)
        for request in chunks:
            if not first_token[numbers[request]] and request.length > load.input_len:
                first_token[numbers[request]] = len(recorder.steps)
            if request.done:
                ended[numbers.pop(request)] = len(recorder.steps)
    moments = np.array(sent), np.array(first_token), np.array(ended)
    return Schedule(recorder.steps, *moments, scheduler.preemptions)
