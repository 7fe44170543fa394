"""From a request's bytes to a job in the queue. None of the work is on the event loop."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import anyio
from anyio.to_thread import run_sync

from zoo_core.host.arguments import ArgumentError
from zoo_runner.chat.answer import AnswerForm
from zoo_runner.chat.grammar import GrammarProcess
from zoo_runner.chat.lark import GrammarSource
from zoo_runner.chat.prompt import PromptTooLong
from zoo_runner.chat.strict import Json
from zoo_runner.engine.engine import Prompt
from zoo_runner.engine.sampling import Sampling
from zoo_runner.serve.errors import ApiError
from zoo_runner.serve.formats import ChatFormatter, CompletionFormatter, Formatter
from zoo_runner.serve.schemas import ChatBody, CompletionBody
from zoo_runner.serve.worker import Job, Worker

MOST_LOGPROBS_IN_ALL = 2**20
_MOST_PROMPT_TOKENS = 2**23
_MOST_ECHOED_CHARACTERS = 2**25
_MOST_BRACKETS = 2**17  # and one more for each token of the context
_LARGE_BYTES = 2**16
_COMPILES_AT_ONCE = 16


def check_logprobs(tokens: int, sampling: Sampling) -> None:
    if tokens * ((sampling.logprobs or 0) + 1) > MOST_LOGPROBS_IN_ALL:
        raise ArgumentError(
            f"the answer would hold over {MOST_LOGPROBS_IN_ALL:,} log-probabilities: "
            "ask for fewer, or for fewer tokens or choices",
            "logprobs",
        )


@dataclass(frozen=True)
class _Parsed:
    body: ChatBody | CompletionBody
    sampling: Sampling
    prompts: list[list[int]]
    echoes: list[str]
    form: AnswerForm
    grammar: GrammarSource | None


class Preprocessor:
    """Large bodies go two at a time, which bounds their memory and lets small ones pass."""

    def __init__(self, worker: Worker, names: Sequence[str], defaults: Json) -> None:
        self._worker, self._engine = worker, worker.engine
        self._names, self._defaults = names, defaults
        self._large, self._small = anyio.CapacityLimiter(2), anyio.CapacityLimiter(8)
        self._compiles = anyio.Semaphore(_COMPILES_AT_ONCE)

    def require_served(self, name: str) -> None:
        if name.casefold() not in map(str.casefold, self._names):
            message = f"this server runs {self._names[0]!r}, not {name!r}"
            raise ApiError(404, message, "model_not_found", "model")

    async def submit(
        self, schema: type[ChatBody | CompletionBody], data: bytes
    ) -> tuple[Job, Formatter]:
        limiter = self._large if len(data) > _LARGE_BYTES else self._small
        in_a_thread = partial(run_sync, limiter=limiter)
        parsed: _Parsed = await in_a_thread(self._parse, schema, data)
        compiled = None
        try:
            if parsed.grammar:
                async with self._compiles:
                    compiled = await run_sync(self._engine.compile_grammar, parsed.grammar)
                    await anyio.wait_readable(compiled.fileno())
            formatter: Formatter = await in_a_thread(self._choices, parsed, compiled)
            self._worker.submit(job := Job(formatter.requests, compiled))
        except BaseException:  # a cancellation too
            if compiled:
                compiled.close()
            raise
        return job, formatter

    def _parse(self, schema: type[ChatBody | CompletionBody], data: bytes) -> _Parsed:
        engine = self._engine
        # Parsing holds the GIL, for a time that the number of lists and objects decides.
        if data.count(b"[") + data.count(b"{") > (most := _MOST_BRACKETS + engine.context_limit):
            raise ArgumentError(f"the body has over {most:,} opening brackets and braces")
        body = schema.parse(data)
        self.require_served(body.model or self._names[0])
        if isinstance(body, ChatBody):
            self._worker.require_room(body.n)
            sampling = body.sampling(self._defaults, engine.context_limit)
            prompt, form = engine.encode_chat(body)
            prompts, echoes = [prompt], []
        else:
            self._worker.require_room(len(body.prompts) * body.n)
            sampling, form = body.sampling(self._defaults), AnswerForm(constraint=body.constraint())
            prompts = [engine.encode(prompt) for prompt in body.prompts]
            echoes = [self._text_of(prompt) for prompt in body.prompts if body.echo]
        if sampling.max_tokens and engine.context_limit in map(len, prompts):
            raise PromptTooLong(
                f"the prompt's {engine.context_limit} tokens fill the whole context"
            )
        _check_totals(body.n, prompts, echoes, sampling)
        return _Parsed(body, sampling, prompts, echoes, form, engine.grammar_source(form))

    def _text_of(self, prompt: Prompt) -> str:
        if isinstance(prompt, str):
            return prompt
        engine = self._engine
        return engine.tokenizer.decode(prompt, special=True) if engine.has_tokenizer else ""

    def _choices(self, parsed: _Parsed, compiled: GrammarProcess | None) -> Formatter:
        engine, body = self._engine, parsed.body
        requests = [
            engine.request(prompt, parsed.sampling, parsed.form, compiled, choice)
            for prompt in parsed.prompts
            for choice in range(body.n)
        ]
        if isinstance(body, ChatBody):
            return ChatFormatter(self._names[0], engine, body, requests)
        return CompletionFormatter(self._names[0], engine, body, requests, parsed.echoes)


def _check_totals(n: int, prompts: list[list[int]], echoes: list[str], sampling: Sampling) -> None:
    tokens = n * sum(map(len, prompts))
    for total, most, what in (
        (tokens, _MOST_PROMPT_TOKENS, "tokens of prompts"),
        (n * sum(map(len, echoes)), _MOST_ECHOED_CHARACTERS, "echoed characters"),
    ):
        if total > most:
            raise ArgumentError(f"the choices together have {total:,} {what}, over {most:,}", "n")
    if sampling.scores_prompt:
        check_logprobs(tokens, sampling)
