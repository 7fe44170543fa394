"""DeepSeek V3.2's chats. Its checkpoints have no template, so this follows encoding_dsv32.py."""

from collections.abc import Sequence
from dataclasses import replace

from zoo_deepseek_v3_2 import chat_v3, dsml
from zoo_deepseek_v3_2.dsml import ASSISTANT, BOS, DSML, EOS, USER, Json

CALLS, END_CALLS = f"<{DSML}function_calls>", f"</{DSML}function_calls>"
RESULT_TAGS = ("<function_results>", "</function_results>", "<result>", "</result>")
# The model was trained on these very words.
TOOLS = f"""## Tools

You have access to a set of tools you can use to answer the user's question.
You can invoke functions by writing a "{CALLS}" block like the following as part of your reply \
to the user:
{CALLS}
<{DSML}invoke name="$FUNCTION_NAME">
<{DSML}parameter name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE</{DSML}parameter>
...
</{DSML}invoke>
<{DSML}invoke name="$FUNCTION_NAME2">
...
</{DSML}invoke>
{END_CALLS}

String and scalar parameters should be specified as is without any escaping or quotes, while \
lists and objects should use JSON format. The "string" attribute should be set to "true" for \
string type parameters and "false" for other types (numbers, booleans, arrays, objects).

If the thinking_mode is enabled, then after function results you should strongly consider \
outputting a thinking block. Here is an example:

{CALLS}
...
{END_CALLS}

<function_results>
...
</function_results>

<think>...thinking about results</think>

Here are the functions available in JSONSchema format:
<functions>
{{schemas}}
</functions>
"""


def render(
    messages: Sequence[Json],
    tools: Sequence[Json] | None,
    /,
    thinking: bool | None = None,
    enable_thinking: bool = False,
    **_: object,
) -> str:
    """Only the turns from the last user's on keep their reasoning."""
    thinking = enable_thinking if thinking is None else thinking
    messages = dsml.with_tools(messages, tools, TOOLS)
    last_user = max((n for n, m in enumerate(messages) if m["role"] == "user"), default=-1)
    prompt, answer_is_open, results_due = BOS, False, 0
    for number, message in enumerate(messages):
        role, content = message["role"], message["content"]
        reasons = thinking and number >= last_user
        opening = "<think>" if reasons else "</think>"
        if role == "system":
            if answer_is_open:
                raise ValueError("a system turn cannot stand between a question and its answer")
            prompt += content
        elif role == "user":
            prompt += USER + content + ASSISTANT + opening
        elif role == "assistant":
            if reasons:
                prompt += message.get("reasoning_content", "") + "</think>"
            prompt += content + dsml.write_calls(message, (CALLS, END_CALLS)) + EOS
        else:
            if not results_due:
                raise ValueError("a tool's result must follow the assistant's call")
            if messages[number - 1]["role"] != "tool":
                prompt += "\n\n<function_results>"
            prompt += f"\n<result>{content}</result>"
            if results_due == 1:
                prompt += f"\n</function_results>\n\n{opening}"
        results_due = results_due - 1 if role == "tool" else len(message.get("tool_calls", ()))
        answer_is_open = role in ("user", "tool")
    if results_due:
        raise ValueError("every tool call of the last answer needs its result")
    return prompt


FORMAT = replace(
    dsml.chat_format("deepseek_v32", (CALLS, END_CALLS), RESULT_TAGS, render),
    variants=chat_v3.VARIANTS,
)
