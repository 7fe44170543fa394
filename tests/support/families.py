"""Each family's chat format on a small tokenizer, and what its model might say."""

import json

import pydantic

from support.chats import (
    CLOCK,
    DEEPSEEK_TAGS,
    DSML,
    save_chat_tokenizer,
)
from zoo_core.plugin import ChatFormat
from zoo_deepseek_v3_2.chat import FORMAT as V32
from zoo_deepseek_v3_2.chat_v3 import CALL, CALLS, END_CALL, END_CALLS, SEP
from zoo_deepseek_v3_2.chat_v3 import FORMAT as R1
from zoo_deepseek_v4.chat import FORMAT as V4
from zoo_glm.chat import FORMAT as GLM
from zoo_gpt_oss.chat import FORMAT as HARMONY
from zoo_qwen3.chat import FORMAT as QWEN3
from zoo_qwen3_5.chat import FORMAT as QWEN3_5
from zoo_runner.chat.answer import Answer, AnswerForm
from zoo_runner.chat.messages import Chat
from zoo_runner.chat.prompt import ChatEncoder
from zoo_runner.chat.stream import TextStream
from zoo_runner.checkpoint.tokenizer import Tokenizer

THINK = ("<think>", "</think>")
# What zoo-qwen3 had at 3ff4247.
RESPONSE_TEMPLATE = ChatFormat(
    reasoning_tags=THINK,
    call_tags=("<tool_call>", "</tool_call>"),
    call_field={"content": "json", "transform": {"function": "{content}"}},
)
TOKENS = {
    "glm": [*THINK, *GLM.call_tags, *GLM.other_tags],
    "r1": [*THINK, CALLS, END_CALLS, CALL, END_CALL, SEP],
    "harmony": [
        f"<|{name}|>" for name in ("channel", "message", "start", "end", "call", "constrain")
    ],
}
FORMATS = {"qwen3": QWEN3, "qwen3.5": QWEN3_5, "v3.2": V32, "v4": V4}
FORMATS |= {"glm": GLM, "r1": R1}
MORE_FORMATS = {"harmony": HARMONY, "call_field": RESPONSE_TEMPLATE}
MORE_FORMATS |= {"v4-0731": V4.variants[0]}
MARKINGS = ["special", "added", "text"]
ASK = [{"role": "user", "content": "Q"}]


class Family:
    def __init__(self, folder, name, marked):
        own = {"tags": DEEPSEEK_TAGS, "template": None} if name.startswith("v") else {}
        if name in TOKENS:
            own = {"tags": TOKENS[name]}
        save_chat_tokenizer(folder, marked=marked, **own)
        self.tokenizer = Tokenizer(folder)
        self.encoder = ChatEncoder(self.tokenizer, (FORMATS | MORE_FORMATS)[name])

    def encode(self, messages=ASK, **fields):
        return self.encoder.encode(Chat.model_validate({"messages": messages, **fields}))

    def prompt(self, *arguments, **fields):
        return self.tokenizer.decode(self.encode(*arguments, **fields)[0], special=True)

    def read(self, said, cut_off=False, **fields):
        """The answer of a model that says this text, or these ids."""
        ids = self.tokenizer.encode(said) if isinstance(said, str) else said
        end = None if cut_off else min(self.tokenizer.end_tokens)
        return streamed(self.tokenizer, ids, form=self.encode(**fields)[1], end_token=end)


def streamed(tokenizer, ids, prompt=(), stops=(), form=None, end_token=None):
    stream, answer = TextStream(tokenizer, prompt, stops, form or AnswerForm()), Answer()
    for token in ids:
        if not stream.stopped:
            stream.add(token)
            answer.extend(stream.take())
    stream.end(end_token)
    answer.extend(stream.take())
    return answer


def calls_of(answer):
    functions = (call["function"] for call in answer.tool_calls)
    return [(function["name"], json.loads(function["arguments"])) for function in functions]


def dsml(block):
    return (
        f'<{DSML}{block}>\n<{DSML}invoke name="f">\n'
        f'<{DSML}parameter name="text" string="true">  7\n</{DSML}parameter>\n'
        f'<{DSML}parameter name="count" string="false">7</{DSML}parameter>\n'
        f'<{DSML}parameter name="place" string="false">{{"x": [true]}}</{DSML}parameter>\n'
        f'</{DSML}invoke>\n<{DSML}invoke name="clock">\n\n</{DSML}invoke>\n</{DSML}{block}>'
    )


TWO_CALLS = {
    "qwen3": '<tool_call>\n{"name": "f", "arguments": {"text": "  7\\n", "count": 7, "place": '
    '{"x": [true]}}}\n</tool_call>\n<tool_call>\n{"name": "clock"}\n</tool_call>',
    "qwen3.5": "<tool_call>\n<function=f>\n<parameter=text>\n  7\n\n</parameter>\n"
    '<parameter=count>\n7\n</parameter>\n<parameter=place>\n{"x": [true]}\n</parameter>\n'
    "</function>\n</tool_call>\n<tool_call>\n<function=clock>\n</function>\n</tool_call>",
    "v3.2": dsml("function_calls"),
    "v4": dsml("tool_calls"),
    "glm": "<tool_call>f<arg_key>text</arg_key><arg_value>  7\n</arg_value><arg_key>count</arg_key>"
    '<arg_value>7</arg_value><arg_key>place</arg_key><arg_value>{"x": [true]}</arg_value>'
    "</tool_call><tool_call>clock</tool_call>",
    "r1": f"{CALLS}{CALL}function{SEP}f\n```json\n"
    f'{{"text": "  7\\n", "count": 7, "place": {{"x": [true]}}}}\n```{END_CALL}\n'
    f"{CALL}function{SEP}clock\n```json\n{{}}\n```{END_CALL}{END_CALLS}",
}
ARGUMENTS = {"text": "  7\n", "count": 7, "place": {"x": [True]}}


class Place(pydantic.BaseModel):
    x: list[bool]


class Typed(pydantic.BaseModel):
    text: str
    count: int
    place: Place | None


TOOLS = [
    {"type": "function", "function": {"name": "f", "parameters": Typed.model_json_schema()}},
    CLOCK,
]
