"""What an answer may hold, and what it does hold."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from zoo_core.plugin.chat import ChatFormat
from zoo_runner.chat.constraints import Constraint
from zoo_runner.chat.strict import Json


@dataclass(frozen=True, kw_only=True)
class AnswerForm:
    """What an answer may hold. The default is plain text that continues its prompt."""

    format: ChatFormat = field(default_factory=ChatFormat)
    """The model's, less the tags of whatever this answer cannot have."""
    starts_in_reasoning: bool = False
    tools: Sequence[Json] = ()
    must_call: bool = False
    several_calls: bool = True
    constraint: Constraint | None = None
    continues_prompt: bool = True


def tags_of(chat_format: ChatFormat) -> tuple[str, ...]:
    tags = [*(chat_format.reasoning_tags or ()), *(chat_format.call_tags or ())]
    if channels := chat_format.channels:
        tags += [channels.body_tag, channels.end_tag, channels.content_header]
    return (*tags, *chat_format.other_tags)


@dataclass
class Answer:
    """An answer, or what it gained in a step."""

    text: str = ""
    reasoning: str = ""
    tool_calls: list[Json] = field(default_factory=list)

    def extend(self, later: "Answer") -> None:
        self.text += later.text
        self.reasoning += later.reasoning
        self.tool_calls += later.tool_calls
