"""A checkpoint's tokenizer and chat template."""

import json
import re
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from zoo_core.errors import ZooError, first_line
from zoo_core.host.cache import scratch_dir
from zoo_core.runtime.checkpoint.files import read_json, read_text

Turn = Mapping[str, str]
"""A "role" and its "content"."""

_FILE = "tokenizer.json"
_CONTROL_TOKEN = re.compile("<[|\uff5c].*>")  # not every tokenizer marks these as special
_FALLBACK_BYTE = re.compile("<0x([0-9A-F]{2})>")
_BREAK = uuid.uuid4().hex


def has_tokenizer(folder: Path) -> bool:
    return any(path.name == _FILE for path in folder.iterdir())


def _copy_as_utf8(folder: Path, copy: Path) -> None:
    """transformers refuses the byte-order marks and UTF-16 that Windows editors write."""
    for name in (_FILE, "tokenizer_config.json", "special_tokens_map.json"):
        if name == _FILE or (folder / name).exists():
            (copy / name).write_text(json.dumps(read_json(folder / name)))
    if (template := folder / "chat_template.jinja").exists():
        (copy / template.name).write_text(read_text(template), "utf-8")


class Tokenizer:
    def __init__(self, folder: Path, template: str | None = None) -> None:
        """`template` is the chat template to use if the checkpoint has none."""
        # Not AutoTokenizer: this class takes tokenizer.json as it is, and runs no remote code.
        from transformers import PreTrainedTokenizerFast

        with scratch_dir() as copy:
            _copy_as_utf8(folder, copy)
            try:
                self._tokenizer: Any = PreTrainedTokenizerFast.from_pretrained(copy)
            except Exception as error:  # tokenizers raises plain Exception
                cause = first_line(error)
                raise ZooError(f"cannot load the tokenizer in {folder}: {cause}") from error
        self.size: int = max(self._tokenizer.get_vocab().values()) + 1
        self.end_tokens: set[int] = {self._tokenizer.eos_token_id} - {None}
        self._tokenizer.chat_template = self._tokenizer.chat_template or template
        self._backend = self._tokenizer.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        added = self._backend.get_added_tokens_decoder().values()
        controls = (t.content for t in added if t.special or _CONTROL_TOKEN.fullmatch(t.content))
        after_first = (f"(?<={re.escape(c[0])})(?={re.escape(c[1:])})" for c in controls if c[1:])
        self._inside_control = re.compile("|".join(after_first) or "(?!)")

    def encode(self, text: str) -> list[int]:
        """As it is: the text of a control token is that token."""
        return self._encode(text, opening=True)

    def encode_chat(self, turns: Sequence[Turn]) -> list[int]:
        """The turns, and the assistant's opened after them. Their contents stay plain text."""
        if not self._tokenizer.chat_template:
            raise ZooError(
                "this checkpoint has no chat template: use --raw, or /v1/completions, "
                "to continue a text"
            )
        broken = [{**t, "content": self._inside_control.sub(_BREAK, t["content"])} for t in turns]
        try:
            text = self._tokenizer.apply_chat_template(
                broken, tokenize=False, add_generation_prompt=True
            )
        except Exception as error:  # a template can raise anything
            raise ZooError(f"the checkpoint's chat template failed: {first_line(error)}") from error
        # A template writes the opening token itself.
        return [t for piece in text.split(_BREAK) for t in self._encode(piece, opening=False)]

    def _encode(self, text: str, *, opening: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            found = ascii(text[error.start])
            raise ZooError(f"the prompt is not valid Unicode: it holds {found}") from error
        # Unlike `encode`, this lets other threads run meanwhile.
        return list(self._backend.encode_batch([text], add_special_tokens=opening)[0].ids)

    def decode(self, token_ids: list[int]) -> str:
        return str(self._backend.decode(token_ids, skip_special_tokens=True))

    def bytes_of(self, token_id: int) -> bytes:
        """One token's share of the UTF-8 text, which may be a part of a character."""
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        name: str = self._backend.id_to_token(token_id) or ""
        text: str = self._backend.decode([token_id], skip_special_tokens=False)
        if fallback := _FALLBACK_BYTE.fullmatch(name):
            return bytes.fromhex(fallback[1])
        if "\ufffd" in text:
            byte_of = {char: byte for byte, char in bytes_to_unicode().items()}  # type: ignore[no-untyped-call]
            if set(name) <= byte_of.keys():
                return bytes(byte_of[char] for char in name)
        # SentencePiece's decoder drops the space that starts a text.
        return (name.replace("\u2581", " ") if name.startswith("\u2581") else text).encode()
