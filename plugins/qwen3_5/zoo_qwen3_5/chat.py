"""Qwen3.5's answers. A call's arguments are plain text, and the tool's schema gives their types."""

from zoo_core.plugin import ChatFormat

FORMAT = ChatFormat(
    reasoning_tags=("<think>", "</think>"),
    call_tags=("<tool_call>", "</tool_call>"),
    call_field={
        "open_pattern": r"<function=(?P<name>[^>\n]+)>",
        "close_pattern": r"</function>(?=\s*(<function=|\Z))",
        "content": "xml-inline",
        "content_args": {
            "tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>"
            r"(?=\s*(<parameter=|\Z))"
        },
        "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
    },
    other_tags=[
        *("<tool_response>", "</tool_response>"),
        *("<function=", "</function>", "<parameter=", "</parameter>"),
    ],
    media_keys=["image_token_id", "video_token_id"],
)
