"""How a family's chats write reasoning and tool calls."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class ChatFormat:
    """What `Family.chat_format` names. A tag may be one token, or plain text, or a mix of both."""

    reasoning_tags: tuple[str, str] | None = None
    """The tags that open and close the reasoning at the start of an answer."""
    call_tags: tuple[str, str] | None = None
    """The tags that open and close a block of tool calls."""
    call_field: Mapping[str, Any] = field(default_factory=dict)
    """How to read the text between the `call_tags`: one field of a transformers response template,
    whose `transform` gives `{"function": {"name": ..., "arguments": ...}}`."""
    other_tags: Sequence[str] = ()
    """The rest of the format's markup. Like the tags above, it stays text when a user types it."""
    render: Callable[..., str] | None = None
    """Writes the prompt, for checkpoints that have no chat template.

    It is called as `render(messages, tools, **chat_template_kwargs)`, with the values that a
    template would get, and raises `ValueError` for a chat that the format cannot express.
    """
    media_keys: Sequence[str] = ()
    """The keys of config.json whose token ids stand for images or videos. They are refused."""
