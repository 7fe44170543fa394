"""How a family's chats write reasoning and tool calls."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True, kw_only=True)
class Channels:
    """For an answer that is a series of messages, each with a header, as in OpenAI's harmony.

    The format's `reasoning_tags` and `call_tags` are then the usual way to start and end such a
    message, which a grammar holds the model to. A call's pattern matches its header and its body.
    """

    body_tag: str
    """The tag between a message's header and its body."""
    end_tag: str
    """The tag that ends a message, if another follows."""
    channel_of: Callable[[str], Literal["reasoning", "content", "call"]]
    """Says from a header's text what the body is."""
    content_header: str
    """The header, with the `body_tag`, that a grammar puts before the content."""


@dataclass(frozen=True, kw_only=True)
class ChatFormat:
    """What `Family.chat_format` names. A tag may be one token, or plain text, or a mix of both."""

    name: str = ""
    """What `--chat-format` calls it. Use the name of vLLM's tool-call parser, if it has one."""
    reasoning_tags: tuple[str, str] | None = None
    """The tags that open and close the reasoning at the start of an answer."""
    call_tags: tuple[str, str] | None = None
    """The tags that open and close a block of tool calls."""
    call_patterns: Sequence[str] = ()
    """Regular expressions for one call, with the groups `name` and `arguments`.

    A block holds calls only if these match all of it but whitespace. In them, `.` also matches a
    line feed. By default a block is one JSON object, `{"name": ..., "arguments": {...}}`.
    """
    argument_patterns: Sequence[str] = ()
    """Regular expressions for one argument, if `arguments` is not a JSON object.

    They too must match all but whitespace. Each has the group `key`, and one of `string`, `json`
    and `value`, which is text whose type the tool's schema gives. Let none of these match the tag
    that opens an argument, or a missing closing tag would merge two arguments.
    """
    call_field: Mapping[str, Any] = field(default_factory=dict)
    """In place of the patterns: one field of a transformers response template, whose `transform`
    gives `{"function": {"name": ..., "arguments": ...}}`. It skips what it cannot read."""
    channels: Channels | None = None
    """Set it if headers, and not the tags alone, tell the parts of an answer apart."""
    other_tags: Sequence[str] = ()
    """The rest of the format's markup. Like the tags above, it stays text when a user types it."""
    render: Callable[..., str] | None = None
    """Writes the prompt, for checkpoints that have no chat template.

    It is called as `render(messages, tools, **chat_template_kwargs)`, with the values that a
    template would get, and raises `ValueError` for a chat that the format cannot express.
    """
    adapt: Callable[..., Sequence[Mapping[str, Any]]] | None = None
    """`adapt(messages, tools)` gives the messages for a template that wants them in another shape.

    It gets each message's `content` as text, any reasoning as `reasoning_content`, and each call's
    `arguments` as a dict.
    """
    part_separator: str = "\n"
    """What joins the parts of a message whose content is a list."""
    media_keys: Sequence[str] = ()
    """The keys of config.json whose token ids stand for images or videos. They are refused."""
    variants: Sequence["ChatFormat"] = ()
    """The family's other formats. The first that `fits` a checkpoint takes this one's place."""
    fits: Callable[[str, Mapping[str, Any]], bool] | None = None
    """For a variant: whether a checkpoint with this chat template and config.json uses it."""
