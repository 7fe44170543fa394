"""Qwen3's answers: reasoning, text, and then each tool call as JSON between tags."""

from zoo_core.plugin import ChatFormat

FORMAT = ChatFormat(
    reasoning_tags=("<think>", "</think>"),
    call_tags=("<tool_call>", "</tool_call>"),
    call_field={"content": "json", "transform": {"function": "{content}"}},
    other_tags=["<tool_response>", "</tool_response>"],
)
