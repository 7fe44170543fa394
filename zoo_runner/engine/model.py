"""What `zoo_core.load` returns."""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch

from zoo_core.errors import ZooError
from zoo_core.plugin.step import pages_for
from zoo_runner.chat.answer import Answer, AnswerForm
from zoo_runner.chat.constraints import Constrained
from zoo_runner.chat.messages import Chat
from zoo_runner.chat.strict import Json, explained
from zoo_runner.engine.engine import Engine, Prompt
from zoo_runner.engine.request import FinishReason, Request
from zoo_runner.engine.sampling import Logprobs, Sampling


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
    reasoning_content: str | None = None
    """What the model thought before a chat's answer. It is not a part of `text`."""
    tool_calls: list[Json] = field(default_factory=list)
    """In OpenAI's shape."""


class Model:
    """A loaded model. Calls from several threads take turns."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._one_call_at_a_time = threading.RLock()  # a callback may ask for logits
        self._generating = False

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
        prompts: Iterable[Prompt | Sequence[Json]],
        max_tokens: int = 16,
        temperature: float = 0.0,
        ignore_eos: bool = False,
        *,
        top_p: float = 1.0,
        top_k: int = 0,
        min_p: float = 0.0,
        repetition_penalty: float = 1.0,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        logit_bias: Mapping[int, float] | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        stop_token_ids: Sequence[int] = (),
        logprobs: int | None = None,
        response_format: Json | None = None,
        chat: bool = False,
        chat_template_kwargs: Json | None = None,
        tools: list[Json] | None = None,
        tool_choice: str | Json | None = None,
        on_text: Callable[[int, str], None] | None = None,
        on_reasoning: Callable[[int, str], None] | None = None,
    ) -> list[Completion]:
        """Complete texts, id lists or chats, as one batch.

        A chat is a list of OpenAI's messages. With `chat`, each text is a chat of one user's turn.
        The other keywords mean what they do in the server. `on_text` and `on_reasoning` get a
        prompt's index and each new piece of its answer, and never half a character.
        """
        sampling = Sampling(
            max_tokens=max_tokens,
            temperature=temperature,
            top_p=top_p,
            top_k=top_k,
            min_p=min_p,
            repetition_penalty=repetition_penalty,
            presence_penalty=presence_penalty,
            frequency_penalty=frequency_penalty,
            logit_bias=logit_bias or {},
            seed=seed,
            ignore_eos=ignore_eos,
            stop=[stop] if isinstance(stop, str) else stop,
            stop_token_ids=stop_token_ids,
            logprobs=logprobs,
        )
        options = {
            "chat_template_kwargs": chat_template_kwargs,
            "tools": tools,
            "tool_choice": tool_choice,
        }
        listed = [prompts] if isinstance(prompts, str) else prompts
        encoded = [self._encode(prompt, chat, options, response_format) for prompt in listed]
        compiled, requests = cache(self._engine.compile_grammar), []
        for tokens, form in encoded:
            source = self._engine.grammar_source(form)
            requests.append(
                self._engine.request(tokens, sampling, form, source and compiled(source))
            )
        with self._one_call_at_a_time:
            if self._generating:
                raise ZooError("generate cannot be called from its own on_text or on_reasoning")
            self._engine.reserve_for([pages_for(request.length_limit) for request in requests])
            answers = self._finish(requests, on_text, on_reasoning)
        return [
            Completion(
                request.new_tokens,
                answer.text if request.stream else None,
                request.finish_reason or "length",
                request.drafted,
                request.accepted,
                None if logprobs is None else request.logprobs,
                answer.reasoning or None,
                answer.tool_calls,
            )
            for request, answer in zip(requests, answers, strict=True)
        ]

    def _encode(
        self, prompt: Any, chat: bool, options: Json, response_format: Json | None
    ) -> tuple[list[int], AnswerForm]:
        if chat and isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        with explained(Chat):
            wanted = Constrained.model_validate({"response_format": response_format})
            if isinstance(prompt, list) and prompt and isinstance(prompt[0], dict):
                fields = {"messages": prompt, "response_format": response_format, **options}
                return self._engine.encode_chat(Chat.model_validate(fields))
        for name in filter(options.get, options):
            raise ZooError(f"{name} goes with a chat, not with a text to continue or token ids")
        return self._engine.encode(prompt), AnswerForm(constraint=wanted.constraint())

    def _finish(
        self,
        requests: list[Request],
        on_text: Callable[[int, str], None] | None,
        on_reasoning: Callable[[int, str], None] | None,
    ) -> list[Answer]:
        scheduler, numbers = self._engine.scheduler, {r: n for n, r in enumerate(requests)}
        answers = [Answer() for _ in requests]
        try:
            self._generating = True
            for request in requests:
                scheduler.add(request)
            while scheduler.busy:
                for request in self._engine.step():
                    if request.error:
                        raise request.error
                    gained = request.stream.take() if request.stream else Answer()
                    answers[numbers[request]].extend(gained)
                    if on_reasoning and gained.reasoning:
                        on_reasoning(numbers[request], gained.reasoning)
                    if on_text and gained.text:
                        on_text(numbers[request], gained.text)
        finally:
            self._generating = False
            for request in [*scheduler.waiting, *scheduler.running]:
                scheduler.remove(request)
        return answers
