"""Answers in OpenAI's shapes, whole or as the chunks of a stream."""

import time
import uuid
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from functools import cache, partial

from zoo_runner.chat.strict import Json
from zoo_runner.engine.engine import Engine
from zoo_runner.engine.request import Request
from zoo_runner.engine.sampling import Logprobs
from zoo_runner.serve.schemas import Body
from zoo_runner.serve.worker import ChoiceOutput


class Formatter(ABC):
    """For one call. `requests` has one for each choice: the body's `n` for each prompt in turn."""

    prefix: str
    kinds: tuple[str, str]  # whole, and streamed

    def __init__(self, model: str, engine: Engine, body: Body, requests: list[Request]) -> None:
        self.body, self.requests = body, requests
        self._bytes = spelling = cache(partial(_bytes_of, engine))
        self._name = cache(lambda token: spelling(token).decode(errors="backslashreplace"))
        self._opened: set[int] = set()
        self._tokens_sent = 0
        self._head = {
            "id": f"{self.prefix}-{uuid.uuid4().hex}",
            "object": self.kinds[body.stream],
            "created": int(time.time()),
            "model": model,
            "system_fingerprint": f"zoo-{engine.network.platform.name}",
        }

    def answer(self, outputs: list[ChoiceOutput], *, with_usage: bool) -> Json:
        choices = []
        for output in outputs:
            own = self._choice(output, first=output.index not in self._opened)
            ending = {"token_ids": output.token_ids, "finish_reason": output.finish_reason}
            choices.append({"index": output.index, **own, **ending})
            self._opened.add(output.index)
            self._tokens_sent += len(output.token_ids)
        return {**self._head, "choices": choices, "usage": self._usage() if with_usage else None}

    def chunks(self, output: ChoiceOutput, *, with_usage: bool) -> list[Json]:
        return [self.answer([output], with_usage=with_usage)]

    def _usage(self) -> Json:
        prompts = self.requests[:: self.body.n]
        prompt_tokens = sum(request.prompt_length for request in prompts)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self._tokens_sent,
            "total_tokens": prompt_tokens + self._tokens_sent,
            "prompt_tokens_details": {"cached_tokens": sum(request.reused for request in prompts)},
        }

    @abstractmethod
    def _choice(self, output: ChoiceOutput, *, first: bool) -> Json: ...


def _bytes_of(engine: Engine, token: int) -> bytes:
    return engine.tokenizer.bytes_of(token) if engine.has_tokenizer else b"token_id:%d" % token


def _characters(data: bytes) -> int:
    """How many start in this part of a UTF-8 text."""
    return sum(byte & 0xC0 != 0x80 for byte in data)


class CompletionFormatter(Formatter):
    prefix, kinds = "cmpl", ("text_completion", "text_completion")

    def __init__(
        self, model: str, engine: Engine, body: Body, requests: list[Request], echoes: list[str]
    ) -> None:
        """`echoes` has each prompt's text, or nothing if the prompts are not to be echoed."""
        super().__init__(model, engine, body, requests)
        self._echoes = echoes
        self._offsets: Counter[int] = Counter()

    def _choice(self, output: ChoiceOutput, *, first: bool) -> Json:
        request = self.requests[output.index]
        echoing = first and self._echoes
        echo = self._echoes[output.index // self.body.n] if echoing else ""
        choice: Json = {"text": echo + output.answer.text, "logprobs": None}
        if request.sampling.logprobs is None:
            return choice
        tokens = request.tokens[: request.prompt_length] if echoing else []
        entries: list[Logprobs | None] = [None, *request.prompt_logprobs] if echoing else []
        offsets = self._offsets_in(echo, tokens)
        self._offsets[output.index] += len(echo)
        for token in output.token_ids:
            offsets.append(self._offsets[output.index])
            self._offsets[output.index] += _characters(self._bytes(token))
        scored = list(zip([*tokens, *output.token_ids], [*entries, *output.logprobs], strict=True))
        choice["logprobs"] = {
            "tokens": [self._name(token) for token, _ in scored],
            "token_logprobs": [entry and entry.logprob for _, entry in scored],
            "top_logprobs": [entry and self._top(token, entry) for token, entry in scored],
            "text_offset": offsets,
        }
        return choice

    def _offsets_in(self, text: str, tokens: Sequence[int]) -> list[int]:
        """A tokenizer may have put a token, or a space, in front of what the text holds."""
        data, at, offset, offsets = text.encode(), 0, 0, []
        for token in tokens:
            offsets.append(offset)
            own = self._bytes(token)
            if not at and not data.startswith(own):
                own = own[1:] if own.startswith(b" ") else b""
            at, offset = at + len(own), offset + _characters(own)
        return offsets

    def _top(self, token: int, entry: Logprobs) -> dict[str, float]:
        """The likeliest tokens and the chosen one. Of two with the same name, the likelier."""
        top: dict[str, float] = {}
        for other, logprob in (entry.top | {token: entry.logprob}).items():
            top.setdefault(self._name(other), logprob)
        return top


class ChatFormatter(Formatter):
    prefix, kinds = "chatcmpl", ("chat.completion", "chat.completion.chunk")

    def __init__(self, model: str, engine: Engine, body: Body, requests: list[Request]) -> None:
        super().__init__(model, engine, body, requests)
        self._calls_sent: Counter[int] = Counter()

    def chunks(self, output: ChoiceOutput, *, with_usage: bool) -> list[Json]:
        """A choice opens with only its role, or OpenAI's client counts its first logprobs twice."""
        opening = [] if output.index in self._opened else [ChoiceOutput(output.index)]
        return [self.answer([one], with_usage=with_usage) for one in (*opening, output)]

    def _choice(self, output: ChoiceOutput, *, first: bool) -> Json:
        answer = output.answer
        message: Json = {"role": "assistant"} if first else {}
        message |= {"content": answer.text, "reasoning_content": answer.reasoning or None}
        if answer.tool_calls and self.body.stream:
            numbered = enumerate(answer.tool_calls, self._calls_sent[output.index])
            message["tool_calls"] = [{"index": number, **call} for number, call in numbered]
            self._calls_sent[output.index] += len(answer.tool_calls)
        elif answer.tool_calls:
            message |= {"content": answer.text or None, "tool_calls": answer.tool_calls}
        logprobs = self._logprobs(output) if output.logprobs else None
        return {"delta" if self.body.stream else "message": message, "logprobs": logprobs}

    def _logprobs(self, output: ChoiceOutput) -> Json:
        numbers = cache(lambda token: tuple(self._bytes(token)))

        def described(token: int, logprob: float) -> Json:
            return {"token": self._name(token), "logprob": logprob, "bytes": numbers(token)}

        return {
            "content": [
                {**described(t, e.logprob), "top_logprobs": [described(*p) for p in e.top.items()]}
                for t, e in zip(output.token_ids, output.logprobs, strict=True)
            ]
        }
