"""Qwen3.5's answers. Its published templates ask for tool calls in Qwen3-Coder's XML."""

from dataclasses import replace

from zoo_qwen3.chat import JSON_CALLS, XML_CALLS

_XML_CALLS = replace(XML_CALLS, part_separator="")

FORMAT = replace(
    _XML_CALLS,
    media_keys=["image_token_id", "video_token_id"],
    variants=[_XML_CALLS, JSON_CALLS],
)
