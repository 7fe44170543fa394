"""GLM's answers: reasoning, text, and then each tool call with its arguments between tags."""

from zoo_core.plugin import ChatFormat

_ARGUMENT_TAGS = ["<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"]
_TEXT = f"(?:(?!{'|'.join(_ARGUMENT_TAGS)}).)*"

FORMAT = ChatFormat(
    name="glm47",
    reasoning_tags=("<think>", "</think>"),
    call_tags=("<tool_call>", "</tool_call>"),
    call_patterns=[r"(?P<name>[^<>\s]+)(?P<arguments>.*)"],
    argument_patterns=[
        rf"<arg_key>(?P<key>[^<>]+)</arg_key>\s*<arg_value>(?P<value>{_TEXT})</arg_value>"
    ],
    other_tags=[*_ARGUMENT_TAGS, "<tool_response>", "</tool_response>"],
)
