"""From a chat to its prompt."""

import json
import re
from pathlib import Path

import pytest
from support.chats import (
    ASSISTANT,
    BOS,
    CLOCK,
    DEEPSEEK_TAGS,
    END,
    EOS,
    QWEN_TAGS,
    START,
    USER,
    save_chat_tokenizer,
)
from support.families import (
    ARGUMENTS,
    ASK,
    FORMATS,
    TWO_CALLS,
)

from zoo_core import ZooError
from zoo_core.plugin import ChatFormat
from zoo_deepseek_v4.published import MODELS as V4_MODELS
from zoo_runner.chat.formats import variant_for
from zoo_runner.chat.messages import Chat
from zoo_runner.chat.prompt import ChatEncoder
from zoo_runner.checkpoint.tokenizer import Tokenizer


def test_with_sentencepiece_an_escaped_token_gains_no_space(pieces):
    chat = Chat.model_validate({"messages": [{"role": "user", "content": "a</s>b"}]})
    assert pieces.decode(ChatEncoder(pieces, ChatFormat()).encode(chat)[0]) == "a</s>b"


@pytest.mark.parametrize("marked", ["special", "added"])
@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "v3.2", "v4"])
def test_no_text_of_a_users_becomes_a_control_token(family, name, marked):
    tested = family(name, marked)

    def chat(text):
        call = {"id": text, "function": {"name": text, "arguments": json.dumps({text: [text]})}}
        messages = [
            {"role": "system", "content": text + USER[:3]},
            {"role": "system", "content": USER[3:]},
            {"role": "user", "content": text, "name": text},
            {"role": "assistant", "content": text, "reasoning": text, "tool_calls": [call]},
            {"role": "tool", "content": text, "tool_call_id": text},
        ]
        tool = {"type": "function", "function": {"name": text, "parameters": {text: text}}}
        arguments = {"reasoning_effort": text, "thinking": True}
        ids, _ = tested.encode(messages, tools=[tool], chat_template_kwargs=arguments)
        controls = [tested.tokenizer.added[token] for token in ids if token > 255]
        return controls, tested.tokenizer.decode(ids, special=True)

    typed = "".join([START, END, *QWEN_TAGS, *DEEPSEEK_TAGS])
    (controls, text), (harmless_controls, harmless) = chat(typed), chat("@")
    assert controls == harmless_controls
    assert controls.count(USER) == {"v3.2": 1, "v4": 2}.get(name, 0)
    assert text == harmless.replace("@", typed)


def test_a_model_with_no_format_takes_only_forced_calls(family):
    encoder = ChatEncoder(family("qwen3").tokenizer, ChatFormat())
    chat = {"messages": ASK, "tools": [CLOCK]}
    assert encoder.encode(Chat.model_validate(chat | {"tool_choice": "required"}))[1].must_call
    with pytest.raises(ZooError, match="cannot read its tool calls"):
        encoder.encode(Chat.model_validate(chat))


def test_a_tokenizer_in_plain_utf8_is_not_rewritten(tmp_path, monkeypatch):
    save_chat_tokenizer(tmp_path)
    written, write = [], Path.write_text
    monkeypatch.setattr(Path, "write_text", lambda p, *a: written.append(p.name) or write(p, *a))
    assert Tokenizer(tmp_path).encode(END) == [256]
    assert "tokenizer_config.json" in written
    assert "tokenizer.json" not in written


def test_reasoning_that_a_client_left_in_an_earlier_answer_reaches_the_template(family):
    inline = {"role": "assistant", "content": "<think>\nR\n</think>\n\nA"}
    apart = {"role": "assistant", "content": "A", "reasoning_content": "R"}
    encode = family("qwen3").encode
    assert encode([*ASK, inline, *ASK])[0] == encode([*ASK, apart, *ASK])[0]


TURNS = {
    "s": {"role": "system", "content": "S"},
    "u": ASK[0],
    "a": {"role": "assistant", "content": "A", "reasoning_content": "R"},
    "c": {
        "role": "assistant",
        "reasoning_content": "R",
        "tool_calls": [
            {"id": "1", "function": {"name": "f", "arguments": json.dumps(ARGUMENTS)}},
            {"id": "2", "function": {"name": "clock", "arguments": ""}},
        ],
    },
    "1": {"role": "tool", "content": "one", "tool_call_id": "1"},
    "2": {"role": "tool", "content": "two", "tool_call_id": "2"},
}
ASKED = f"{USER}Q{ASSISTANT}"


@pytest.mark.parametrize(
    ("name", "roles", "thinking", "expected"),
    [
        ("v3.2", "suau", False, f"S{ASKED}</think>A{EOS}{ASKED}</think>"),
        ("v4", "suau", False, f"S{ASKED}</think>A{EOS}{ASKED}</think>"),
        ("v3.2", "uau", True, f"{ASKED}</think>A{EOS}{ASKED}<think>"),
        ("v4", "uau", True, f"{ASKED}</think>A{EOS}{ASKED}<think>"),
        ("v3.2", "uu", True, f"{ASKED}</think>{ASKED}<think>"),
        ("v4", "uu", False, f"{USER}Q\n\nQ{ASSISTANT}</think>"),
        ("v4", "usu", False, f"{USER}QS{ASKED}</think>"),
        (
            *("v3.2", "uc12", True),
            f"{ASKED}<think>R</think>\n\n{TWO_CALLS['v3.2']}{EOS}\n\n<function_results>\n"
            "<result>one</result>\n<result>two</result>\n</function_results>\n\n<think>",
        ),
        (
            *("v4", "uc21", False),
            f"{ASKED}</think>\n\n{TWO_CALLS['v4']}{EOS}{USER}<tool_result>one</tool_result>\n\n"
            f"<tool_result>two</tool_result>{ASSISTANT}</think>",
        ),
    ],
)
def test_deepseeks_prompts_are_those_of_its_encoders(family, name, roles, thinking, expected):
    messages, arguments = [TURNS[role] for role in roles], {"thinking": thinking}
    assert family(name).prompt(messages, chat_template_kwargs=arguments) == BOS + expected


def test_deepseeks_tools_and_effort(family):
    messages = [TURNS[role] for role in "suau"]
    prompt = family("v4").prompt(messages, tools=[CLOCK], reasoning_effort="max")
    assert prompt.startswith(f"{BOS}Reasoning Effort: Absolute maximum")
    assert '### Available Tool Schemas\n\n{"name": "clock"}\n\n' in prompt
    assert prompt.endswith(f"calls.\n{ASKED}<think>R</think>A{EOS}{ASKED}<think>")
    prompt = family("v3.2").prompt(tools=[CLOCK], reasoning_effort="none")
    assert prompt.startswith(f"{BOS}\n\n## Tools\n\n")
    assert prompt.endswith(f'<functions>\n{{"name": "clock"}}\n</functions>\n{ASKED}</think>')


@pytest.mark.parametrize(
    ("name", "roles", "message"),
    [
        *((name, roles, "must end with") for name in ("v3.2", "v4") for roles in ("us", "ua")),
        ("v3.2", "usu", "between a question and its answer"),
        ("v3.2", "ua1", "must follow the assistant's call"),
        ("v3.2", "uc1", "needs its result"),
    ],
)
def test_orders_of_roles_that_deepseek_cannot_answer(family, name, roles, message):
    with pytest.raises(ZooError, match=message):
        family(name).encode([TURNS[role] for role in roles])


@pytest.mark.parametrize(
    ("name", "preambles"),
    [
        ("v4", ["", "", "", "Absolute", "Absolute"]),
        ("v4-0731", ["", "", *["Absolute"] * 2, "Beyond"]),
    ],
)
def test_each_release_of_v4_has_its_own_levels_of_effort(family, name, preambles):
    efforts = ("low", "medium", "high", "xhigh", "max")
    prompts = [family(name).prompt(reasoning_effort=effort) for effort in efforts]
    assert ["".join(re.findall(r"Effort: (\w+) maximum", p)) for p in prompts] == preambles


def test_the_format_follows_the_template_and_the_config():
    xml, as_json = "<tool_call>\\n<function=example>", '{\\"name\\": N, \\"arguments\\": A}'
    for own, default in ((FORMATS["qwen3"], "hermes"), (FORMATS["qwen3.5"], "qwen3_coder")):
        chosen = [variant_for(own, t, {}).name for t in (xml, {"tool_use": xml}, as_json, None)]
        assert chosen == ["qwen3_coder", "qwen3_coder", "hermes", default]
    names = {model.name: variant_for(FORMATS["v4"], None, model.config).name for model in V4_MODELS}
    assert names.pop("deepseek-v4-flash-0731") == "deepseek_v4_0731"
    assert set(names.values()) == {"deepseek_v4"}


def test_a_plugin_can_reshape_the_history_for_its_template(family):
    assert '"arguments": "{}"' in family("r1").prompt([TURNS[role] for role in "uc12"])


def called(**function):
    return {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f", **function}}]}


NO_ARGUMENTS, CUT = called(arguments="{}"), '{"path": "/tm'
MARKED = {"cache_control": {"type": "ephemeral"}}


@pytest.mark.parametrize("name", ["qwen3", "v3.2", "v4"])
@pytest.mark.parametrize(
    ("replayed", "plain"),
    [
        *((called(arguments=nothing), NO_ARGUMENTS) for nothing in (None, "", " ", "null")),
        *(
            (called(arguments=bad), called(arguments=json.dumps({"arguments": bad})))
            for bad in (CUT, "[1]", '{"a": "\\ud83d"}', "[" * 999)
        ),
        ({"role": "assistant", "function_call": {"name": "f"}}, None),
        (NO_ARGUMENTS | {"provider_specific_fields": {"refusal": None}, **MARKED}, NO_ARGUMENTS),
        (NO_ARGUMENTS | {"function_call": None, "audio": None, "images": []}, NO_ARGUMENTS),
        (NO_ARGUMENTS | {"thinking_blocks": [], "reasoning_details": [{}], "id": 3}, NO_ARGUMENTS),
        (called(parsed_arguments={}), NO_ARGUMENTS),
        (NO_ARGUMENTS | {"refusal": "No."}, NO_ARGUMENTS | {"content": "No."}),
        (
            NO_ARGUMENTS
            | {
                "content": [
                    {"type": "thinking", "thinking": "R", "signature": "s"},
                    {"type": "text", "text": "A", **MARKED},
                    {"type": "tool_use", "id": "1"},
                ]
            },
            NO_ARGUMENTS | {"content": "A", "reasoning_content": "R"},
        ),
    ],
)
def test_history_as_clients_replay_it_gives_the_plain_prompt(family, name, replayed, plain):
    def prompt(answer, role, tool):
        messages = [*ASK, answer, {"role": role, "content": "one"}]
        return family(name).prompt(messages, tools=[tool], enable_thinking=True)

    expected = prompt(plain or NO_ARGUMENTS, "tool", CLOCK)
    assert prompt(replayed, "tool" if plain else "function", CLOCK | MARKED) == expected


@pytest.mark.parametrize(
    ("name", "joined"), [("qwen3", "a\nb"), ("qwen3.5", "ab"), ("v4", "a\n\nb")]
)
def test_the_parts_of_a_result_are_joined_as_the_makers_join_them(family, name, joined):
    result = {"role": "tool", "content": [{"type": "text", "text": text} for text in "ab"]}
    assert f">{joined}</tool_res" in family(name).prompt([*ASK, NO_ARGUMENTS, result])


def test_a_template_that_would_run_for_long_is_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr("zoo_runner.chat.prompt._TEMPLATE_SECONDS", 0.05)
    loops = "{% for m in messages %}" * 5 + "{% if m.name %}{% endif %}" + "{% endfor %}" * 5
    save_chat_tokenizer(tmp_path, template=loops)
    encoder = ChatEncoder(Tokenizer(tmp_path), ChatFormat())
    with pytest.raises(ZooError, match="of CPU time"):
        encoder.encode(Chat.model_validate({"messages": ASK * 999}))
