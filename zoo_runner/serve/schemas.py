"""The requests that are understood. A field that zoo would have to ignore is refused."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
from pydantic import Field

from zoo_core.errors import ZooError
from zoo_core.host.arguments import ArgumentError
from zoo_runner.chat.constraints import Constrained
from zoo_runner.chat.messages import Chat
from zoo_runner.chat.strict import Json, Strict, UnsupportedArgument, explained
from zoo_runner.checkpoint.files import generation_config
from zoo_runner.engine.engine import Prompt
from zoo_runner.engine.sampling import MOST_LOGPROBS, Sampling, SamplingSettings

_MOST_STOPS, _LONGEST_STOP = 16, 256
_MOST_STOP_IDS = 1_024
_COMPLETION_TOKENS = 16
_SETTINGS = set(SamplingSettings.model_fields)


def checkpoint_defaults(folder: Path) -> Json:
    """The sampling settings in the checkpoint's generation_config.json."""
    given = {name: value for name, value in generation_config(folder).items() if value is not None}
    defaults = {name: given[name] for name in sorted(_SETTINGS & given.keys())}
    if given.get("do_sample") is False:
        defaults["temperature"] = 0
    if "max_new_tokens" in given:
        defaults["max_tokens"] = given["max_new_tokens"]
    try:
        Sampling(**{"max_tokens": 1, **defaults})
    except ZooError as error:
        raise ZooError(f"{folder / 'generation_config.json'}: {error}") from error
    return defaults


class StreamOptions(Strict):
    ignored = frozenset({"include_obfuscation"})

    include_usage: bool = False
    continuous_usage_stats: bool = False


class Body(Constrained, SamplingSettings):
    ignored = frozenset(
        {
            *("user", "metadata", "store", "service_tier", "safety_identifier", "request_id"),
            *("prompt_cache_key", "prompt_cache_retention", "prediction", "return_token_ids"),
        }
    )
    neutral: ClassVar[Json] = {
        **dict.fromkeys(("skip_special_tokens", "spaces_between_special_tokens"), True),
        **dict.fromkeys(("use_beam_search", "include_stop_str_in_output"), False),
        "return_tokens_as_token_ids": False,
        "extra_body": {},
        "length_penalty": 1,
        "priority": 0,
        "suffix": "",
        "bad_words": [],
    }

    model: str | None = None
    max_tokens: int | None = None
    min_tokens: int = 0
    n: int = Field(1, ge=1)
    best_of: int | None = None
    logit_bias: dict[Annotated[int, Field(strict=False)], float] = Field({}, fail_fast=True)
    seed: int | None = None
    stop: list[Annotated[str, Field(max_length=_LONGEST_STOP)]] = Field([], max_length=_MOST_STOPS)
    stop_token_ids: list[int] = Field([], max_length=_MOST_STOP_IDS)
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @classmethod
    def parse(cls, body: bytes) -> Self:
        with explained(cls):
            return cls.model_validate_json(body)

    @pydantic.field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, stop: object) -> object:
        return [stop] if isinstance(stop, str) else stop

    def _sampling(self, defaults: Mapping[str, Any], **own: Any) -> Sampling:
        if self.best_of not in (None, self.n):
            raise UnsupportedArgument("best_of is not supported, other than equal to n", "best_of")
        given = self.model_dump(include=_SETTINGS, exclude_unset=True) | own
        settings = {"temperature": 1.0, **defaults}
        settings |= {name: value for name, value in given.items() if value is not None}
        return Sampling(
            **settings,
            min_tokens=self.min_tokens,
            logit_bias=self.logit_bias,
            seed=None if self.seed is None or self.seed == -1 else self.seed % 2**63,  # as in vLLM
            ignore_eos=self.ignore_eos,
            stop=[stop for stop in self.stop if stop],
            stop_token_ids=self.stop_token_ids,
        )


class CompletionBody(Body):
    ignored = Body.ignored | {"parallel_tool_calls"}
    neutral: ClassVar[Json] = Body.neutral | {"tools": [], "add_special_tokens": True}

    prompt: Any
    logprobs: int | None = None
    echo: bool = False
    tool_choice: Literal["auto", "none"] = "none"

    @property
    def prompts(self) -> list[Prompt]:
        """One text or list of ids, or a list of either."""
        match self.prompt:
            case [str() | list(), *_]:
                return list(self.prompt)
        return [self.prompt]

    def sampling(self, defaults: Mapping[str, Any]) -> Sampling:
        own = {"max_tokens": self.max_tokens, "logprobs": self.logprobs, "echo": self.echo}
        return self._sampling({"max_tokens": _COMPLETION_TOKENS, **defaults}, **own)


class ChatBody(Body, Chat):
    ignored = Body.ignored | {"mm_processor_kwargs"}  # it is for images, which are refused
    neutral: ClassVar[Json] = Body.neutral | {
        **dict.fromkeys(("add_generation_prompt", "include_reasoning"), True),
        **dict.fromkeys(("separate_reasoning", "stream_reasoning"), True),
        **dict.fromkeys(("echo", "continue_final_message", "add_special_tokens"), False),
        "modalities": ["text"],
        "verbosity": "medium",
        "documents": [],
        "functions": [],
        "function_call": "none",
    }

    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MOST_LOGPROBS)

    def sampling(self, defaults: Mapping[str, Any], context_limit: int) -> Sampling:
        if self.top_logprobs and not self.logprobs:
            raise ArgumentError("top_logprobs needs logprobs to be true", "top_logprobs")
        return self._sampling(
            {"max_tokens": context_limit, **defaults},
            max_tokens=self.max_completion_tokens or self.max_tokens,
            logprobs=self.top_logprobs if self.logprobs else None,
        )
