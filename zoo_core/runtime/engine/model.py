"""What `zoo_core.load` returns."""

import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch

from zoo_core.plugin.step import pages_for
from zoo_core.runtime.engine.engine import Engine, Prompt
from zoo_core.runtime.engine.request import FinishReason, Request
from zoo_core.runtime.engine.sampling import Logprobs, Sampling

_POOL_BYTES = 2 * 2**30  # past this, prompts take turns


@dataclass(frozen=True)
class Completion:
    token_ids: list[int]
    """The new tokens, with the stop token if one ended them."""
    text: str | None
    """Up to any stop string. None if the checkpoint has no tokenizer."""
    finish_reason: FinishReason
    drafted: int = 0
    accepted: int = 0
    """With MTP: how many drafts were checked, and how many of them were right."""
    logprobs: list[Logprobs] | None = None
    """One for each new token, if they were asked for."""


class Model:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._one_call_at_a_time = threading.Lock()

    @property
    def platform(self) -> str:
        return self._engine.network.platform.name

    def close(self) -> None:
        """Stop the other ranks, if there are any. They also stop when the model is dropped."""
        self._engine.network.close()

    def logits(self, token_ids: Sequence[int]) -> torch.Tensor:
        """[tokens, vocabulary] in FP32, on the CPU."""
        with self._one_call_at_a_time:
            return self._engine.logits(self._engine.checked(token_ids))

    def generate(
        self,
        prompts: Iterable[Prompt],
        max_tokens: int = 16,
        temperature: float = 0.0,
        ignore_eos: bool = False,
        *,
        top_p: float = 1.0,
        top_k: int = 0,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        logprobs: int | None = None,
        chat: bool = False,
        on_text: Callable[[int, str], None] | None = None,
    ) -> list[Completion]:
        """Complete texts or id lists, as one batch.

        With `chat`, each text is a user's turn in the checkpoint's chat template. `on_text` gets
        a prompt's index and each new piece of its text, and never half a character.
        """
        sampling = Sampling(
            max_tokens=max_tokens,
            temperature=temperature,
            top_p=top_p,
            top_k=top_k,
            seed=seed,
            ignore_eos=ignore_eos,
            stop=[stop] if isinstance(stop, str) else stop,
            logprobs=logprobs,
        )
        listed = [prompts] if isinstance(prompts, str) else prompts
        requests = [self._engine.request(self._encode(p, chat), sampling) for p in listed]
        with self._one_call_at_a_time:
            self._reserve_for(requests)
            self._finish(requests, on_text)
        return [
            Completion(
                request.new_tokens,
                request.stream.text if request.stream else None,
                request.finish_reason or "length",
                request.drafted,
                request.accepted,
                None if logprobs is None else request.logprobs,
            )
            for request in requests
        ]

    def _encode(self, prompt: Prompt, chat: bool) -> list[int]:
        if chat and isinstance(prompt, str):
            return self._engine.encode_chat([{"role": "user", "content": prompt}])
        return self._engine.encode(prompt)

    def _reserve_for(self, requests: list[Request]) -> None:
        needs = [pages_for(request.length_limit) for request in requests]
        affordable = _POOL_BYTES // max(self._engine.network.cache_bytes(1, 0), 1)
        self._engine.reserve(max([min(sum(needs), affordable), *needs]), len(requests))

    def _finish(self, requests: list[Request], on_text: Callable[[int, str], None] | None) -> None:
        scheduler, numbers = self._engine.scheduler, {r: n for n, r in enumerate(requests)}
        try:
            for request in requests:
                scheduler.add(request)
            while scheduler.busy:
                for request in self._engine.step():
                    if request.error:
                        raise request.error
                    if on_text and request.stream and (piece := request.stream.take()):
                        on_text(numbers[request], piece)
        finally:
            for request in [*scheduler.waiting, *scheduler.running]:
                scheduler.remove(request)
