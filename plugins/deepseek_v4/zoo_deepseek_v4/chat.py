"""DeepSeek V4's chats. Its checkpoints have no template, so this follows encoding_dsv4.py."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby

from zoo_deepseek_v3_2 import dsml
from zoo_deepseek_v3_2.dsml import ASSISTANT, BOS, DSML, EOS, USER, Json

CALLS, END_CALLS = f"<{DSML}tool_calls>", f"</{DSML}tool_calls>"
# The model was trained on these very words.
ABSOLUTE_MAXIMUM = """Reasoning Effort: Absolute maximum with no shortcuts permitted.
You MUST be very thorough in your thinking and comprehensively decompose the problem to resolve \
the root cause, rigorously stress-testing your logic against all potential paths, edge cases, and \
adversarial scenarios.
Explicitly write out your entire deliberation process, documenting every intermediate step, \
considered alternative, and rejected hypothesis to ensure absolutely no assumption is left \
unchecked.

"""
BEYOND_MAXIMUM = """Reasoning Effort: Beyond maximum \u2014 exhaustive, relentless, and \
uncompromising.
You MUST reason with the utmost depth and rigor, leaving absolutely nothing to chance: \
exhaustively decompose the problem into its most fundamental components, trace every causal chain \
to its root, and resolve the underlying cause rather than any surface symptom.
Do not stop reasoning until you have independently verified the solution from multiple angles and \
are certain that no assumption remains unchecked and no error remains undiscovered.

"""
# By `reasoning_effort`. DeepSeek's encoders have no "xhigh", which is taken as vLLM takes it.
PREAMBLES = {"xhigh": ABSOLUTE_MAXIMUM, "max": ABSOLUTE_MAXIMUM}
PREAMBLES_0731 = {"high": ABSOLUTE_MAXIMUM, "xhigh": ABSOLUTE_MAXIMUM, "max": BEYOND_MAXIMUM}
TOOLS = f"""## Tools

You have access to a set of tools to help answer the user's question. You can invoke tools by \
writing a "{CALLS}" block like the following:

{CALLS}
<{DSML}invoke name="$TOOL_NAME">
<{DSML}parameter name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE</{DSML}parameter>
...
</{DSML}invoke>
<{DSML}invoke name="$TOOL_NAME2">
...
</{DSML}invoke>
{END_CALLS}

String parameters should be specified as is and set `string="true"`. For all other types \
(numbers, booleans, arrays, objects), pass the value in JSON format and set `string="false"`.

If thinking_mode is enabled (triggered by <think>), you MUST output your complete reasoning \
inside <think>...</think> BEFORE any tool calls or final response.

Otherwise, output directly after </think> with tool calls or final response.

### Available Tool Schemas

{{schemas}}

You MUST strictly follow the above defined tool name and parameter schemas to invoke tool calls.
"""


def render(
    preambles: Mapping[str, str],
    messages: Sequence[Json],
    tools: Sequence[Json] | None,
    /,
    thinking: bool | None = None,
    enable_thinking: bool = False,
    drop_thinking: bool = True,
    reasoning_effort: str | None = None,
    **_: object,
) -> str:
    """Earlier answers keep their reasoning only if there are tools, or without `drop_thinking`."""
    thinking = enable_thinking if thinking is None else thinking
    messages = dsml.with_tools(messages, tools, TOOLS)
    keeps_reasoning = thinking and (bool(tools) or not drop_thinking)
    prompt = BOS + preambles.get(str(reasoning_effort), "") if thinking else BOS
    calls: Sequence[Json] = ()
    # There is no tool's turn: results and users' messages in a row make one user's turn.
    turns = [(role, list(run)) for role, run in groupby(messages, _speaker)]
    for number, (role, run) in enumerate(turns):
        if role == "user":
            prompt += USER + "\n\n".join(_user_parts(run, calls))
            if number + 1 == len(turns):
                prompt += ASSISTANT + ("<think>" if thinking else "</think>")
            elif turns[number + 1][0] == "assistant":
                prompt += ASSISTANT + ("<think>" if keeps_reasoning else "</think>")
        elif role == "system":
            prompt += "".join(message["content"] for message in run)
        else:
            for message in run:
                if keeps_reasoning:
                    prompt += message.get("reasoning_content", "") + "</think>"
                prompt += message["content"] + dsml.write_calls(message, (CALLS, END_CALLS)) + EOS
                calls = message.get("tool_calls", calls)
    return prompt


def _speaker(message: Json) -> str:
    return "user" if message["role"] == "tool" else str(message["role"])


def _user_parts(messages: list[Json], calls: Sequence[Json]) -> list[str]:
    """The results go in the order of their calls, since nothing else says which is which."""
    order = {call["id"]: number for number, call in enumerate(calls) if call.get("id")}
    results = [message for message in messages if message["role"] == "tool"]
    results.sort(key=lambda result: order.get(result.get("tool_call_id"), 0))
    tagged = (f"<tool_result>{result['content']}</tool_result>" for result in results)
    return [next(tagged) if m["role"] == "tool" else m["content"] for m in messages]


_FIRST = replace(
    dsml.chat_format(
        "deepseek_v4",
        (CALLS, END_CALLS),
        ("<tool_result>", "</tool_result>"),
        partial(render, PREAMBLES),
    ),
    part_separator="\n\n",
)
_0731 = replace(
    _FIRST,
    name="deepseek_v4_0731",
    render=partial(render, PREAMBLES_0731),
    # Only its drafter tells that release's config.json from the first one's.
    fits=lambda _, config: bool(config.get("dspark_block_size")),
)
FORMAT = replace(_FIRST, variants=[_0731])
