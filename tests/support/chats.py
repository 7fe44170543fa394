"""Small tokenizers that have a family's tags."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from support.checkpoints import save_byte_tokenizer

START, END = "<|im_start|>", "<|im_end|>"
QWEN_TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
QWEN_TAGS += ["<tool_response>", "</tool_response>"]
DSML = "\uff5cDSML\uff5c"
BOS, EOS, USER, ASSISTANT = (
    f"<\uff5c{name}\uff5c>"
    for name in ("begin\u2581of\u2581sentence", "end\u2581of\u2581sentence", "User", "Assistant")
)
DEEPSEEK_TAGS = ["<think>", "</think>", DSML, BOS, EOS, USER, ASSISTANT]
# Not Qwen's own, but it uses every value that Qwen's does.
TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}{{ reasoning_effort }}"
    "{% for m in messages %}<|im_start|>{{ m.role }}{{ m.name }}:"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{% if m.role == 'tool' %}<tool_response>{{ m.content }}</tool_response>"
    "{% else %}{{ m.content }}{% endif %}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>{% endfor %}<|im_start|>assistant:"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% elif opened %}<think>\n{% endif %}"
)
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "parameters": {
            "type": "object",
            "properties": {"city": {"enum": ["Oslo", "Zürich"]}, "hot": {"type": "boolean"}},
            "required": ["city"],
            "additionalProperties": False,
        },
    },
}
CLOCK = {"type": "function", "function": {"name": "clock"}}


def save_chat_tokenizer(folder, tags=QWEN_TAGS, marked="added", template=TEMPLATE):
    """A token for each byte. The tags are "special" tokens, other "added" ones, or plain "text"."""
    saved = save_byte_tokenizer(folder, template)
    saved.add_special_tokens({"eos_token": END, "bos_token": START})
    if marked != "text":
        saved.add_tokens(tags, special_tokens=marked == "special")
    saved.save_pretrained(folder)
    return saved


def save_sentencepiece_tokenizer(folder, template=None):
    """As Llama 2's: a space is a part of the next word, and other characters fall back to bytes."""
    names = [f"<0x{byte:02X}>" for byte in range(256)] + ["\u2581", "a", "b", "\u2581a"]
    vocabulary = {name: index for index, name in enumerate(names)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("\u2581", "a")], byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    saved = PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="</s>", chat_template=template
    )
    saved.save_pretrained(folder)
    return saved
