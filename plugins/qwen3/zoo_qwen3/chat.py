"""Qwen3's answers: reasoning, text, and then each tool call between tags, as JSON or as XML."""

import re
from dataclasses import replace

from zoo_core.plugin import ChatFormat

JSON_CALLS = ChatFormat(
    name="hermes",
    reasoning_tags=("<think>", "</think>"),
    call_tags=("<tool_call>", "</tool_call>"),
    other_tags=["<tool_response>", "</tool_response>"],
    fits=lambda template, _: bool(re.search(r'"arguments\\?":', template)),
)

_KEY = r"<parameter=(?P<key>[^<>\n]+)>"
_CLOSING = r"</(?:parameter|function)>"
_TEXT = rf"(?!<(?:parameter|function)=|{_CLOSING})."

# Qwen3-Coder's. An argument is plain text, and the tool's schema gives its type.
XML_CALLS = replace(
    JSON_CALLS,
    name="qwen3_coder",
    call_patterns=[
        r"<function=(?P<name>[^<>\n]+)>(?P<arguments>.*?)</function>(?=\s*(?:<function=|\Z))"
    ],
    argument_patterns=[
        # Where the tags have lines of their own, one in the middle of a line closes nothing.
        rf"{_KEY}\n(?P<value>(?:{_TEXT}|(?<!\n){_CLOSING}(?!\n))*?)\n</parameter>",
        rf"{_KEY}\n?(?P<value>(?:{_TEXT})*?)\n?</parameter>",
    ],
    other_tags=[*JSON_CALLS.other_tags, "<function=", "</function>", "<parameter=", "</parameter>"],
    fits=lambda template, _: "<function=" in template,
)

FORMAT = replace(JSON_CALLS, variants=[XML_CALLS])
