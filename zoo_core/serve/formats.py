"""Answers in OpenAI's shapes, whole or as the chunks of a stream."""

import time
import uuid
from abc import ABC, abstractmethod
from collections import Counter
from typing import Any

from zoo_core.runtime.engine.engine import Engine
from zoo_core.runtime.engine.request import Request
from zoo_core.serve.worker import Piece

Json = dict[str, Any]


class Format(ABC):
    """For one call."""

    prefix: str
    kinds: tuple[str, str]  # whole, and streamed

    def __init__(self, model: str, engine: Engine, streamed: bool) -> None:
        self.streamed = streamed
        self._engine = engine
        self._head = {
            "id": f"{self.prefix}-{uuid.uuid4().hex}",
            "object": self.kinds[streamed],
            "created": int(time.time()),
            "model": model,
            "system_fingerprint": f"zoo-{engine.network.platform.name}",
        }

    def answer(self, pieces: list[Piece], counting: list[Request] | None = None) -> Json:
        choices = [
            {
                "index": piece.index,
                **self._content(piece),
                "token_ids": piece.token_ids,
                "logprobs": self._logprobs(piece) if piece.logprobs else None,
                "finish_reason": piece.finish_reason,
            }
            for piece in pieces
        ]
        return {**self._head, "choices": choices, "usage": _usage(counting) if counting else None}

    def _bytes(self, token: int) -> bytes:
        engine = self._engine
        return engine.tokenizer.bytes_of(token) if engine.speaks else b"token_id:%d" % token

    def _name(self, token: int) -> str:
        return self._bytes(token).decode(errors="backslashreplace")

    @abstractmethod
    def _content(self, piece: Piece) -> Json: ...

    @abstractmethod
    def _logprobs(self, piece: Piece) -> Json: ...


def _usage(requests: list[Request]) -> Json:
    prompt = sum(request.prompt_length for request in requests)
    total = sum(request.length for request in requests)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": total - prompt,
        "total_tokens": total,
        "prompt_tokens_details": {"cached_tokens": sum(request.reused for request in requests)},
    }


class TextFormat(Format):
    prefix, kinds = "cmpl", ("text_completion", "text_completion")

    def __init__(self, model: str, engine: Engine, streamed: bool) -> None:
        super().__init__(model, engine, streamed)
        self._characters: Counter[int] = Counter()

    def _content(self, piece: Piece) -> Json:
        return {"text": piece.text}

    def _logprobs(self, piece: Piece) -> Json:
        offsets = []
        for token in piece.token_ids:
            offsets.append(self._characters[piece.index])
            starts_a_character = (byte & 0xC0 != 0x80 for byte in self._bytes(token))
            self._characters[piece.index] += sum(starts_a_character)
        return {
            "tokens": [self._name(token) for token in piece.token_ids],
            "token_logprobs": [entry.logprob for entry in piece.logprobs],
            "top_logprobs": [{self._name(t): p for t, p in e.top.items()} for e in piece.logprobs],
            "text_offset": offsets,
        }


class ChatFormat(Format):
    prefix, kinds = "chatcmpl", ("chat.completion", "chat.completion.chunk")
    _opened = False

    def _content(self, piece: Piece) -> Json:
        role, self._opened = {} if self._opened else {"role": "assistant"}, True
        return {"delta" if self.streamed else "message": {**role, "content": piece.text}}

    def _logprobs(self, piece: Piece) -> Json:
        def described(token: int, logprob: float) -> Json:
            return {"token": self._name(token), "logprob": logprob, "bytes": [*self._bytes(token)]}

        return {
            "content": [
                {**described(t, e.logprob), "top_logprobs": [described(*p) for p in e.top.items()]}
                for t, e in zip(piece.token_ids, piece.logprobs, strict=True)
            ]
        }
