"""A checkpoint's tokenizer and chat template."""

import inspect
import json
import re
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from zoo_core.errors import ZooError, first_line
from zoo_core.host.arguments import ArgumentError
from zoo_core.host.cache import scratch_dir
from zoo_runner.checkpoint.files import check_present, read_json, read_text

_FILE = "tokenizer.json"
_FALLBACK_BYTE = re.compile("<0x([0-9A-F]{2})>")


def has_tokenizer(folder: Path) -> bool:
    return any(path.name == _FILE for path in folder.iterdir())


def _gather_as_utf8(folder: Path, copy: Path) -> None:
    """transformers refuses the byte-order marks and UTF-16 that Windows editors write."""
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        if (folder / name).exists():
            (copy / name).write_text(json.dumps(read_json(folder / name)))
    if (template := folder / "chat_template.jinja").exists():
        (copy / template.name).write_text(read_text(template), "utf-8")
    check_present(large := folder / _FILE)
    with large.open("rb") as file:
        if json.detect_encoding(file.read(4)) == "utf-8":
            (copy / _FILE).symlink_to(large.absolute())
        else:
            (copy / _FILE).write_text(read_text(large), "utf-8")


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        # Not AutoTokenizer: this class takes tokenizer.json as it is, and runs no remote code.
        from transformers import PreTrainedTokenizerFast

        with scratch_dir() as copy:
            _gather_as_utf8(folder, copy)
            try:
                self._tokenizer: Any = PreTrainedTokenizerFast.from_pretrained(copy)
            except Exception as error:  # tokenizers raises plain Exception
                raise ZooError(f"cannot load {folder / _FILE}: {first_line(error)}") from error
        self.size: int = max(self._tokenizer.get_vocab().values()) + 1
        self.end_tokens: set[int] = {self._tokenizer.eos_token_id} - {None}
        self.template: str | Mapping[str, str] | None = self._tokenizer.chat_template
        self.backend = self._tokenizer.backend_tokenizer
        self.backend.no_truncation()
        self.backend.no_padding()
        added = self.backend.get_added_tokens_decoder()
        self.added: dict[int, str] = {number: token.content for number, token in added.items()}
        """The tokens that are found whole in a text, before the rest is split."""
        self.special: set[int] = {number for number, token in added.items() if token.special}
        """The added tokens that `decode` leaves out."""

    def encode(self, text: str) -> list[int]:
        """As it is: the text of a control token is that token."""
        return self._encode([text], opening=True)[0]

    def encode_pieces(self, pieces: Sequence[str]) -> list[int]:
        """One text, in which no token crosses from a piece to the next. Nothing is added to it."""
        # SentencePiece would start each piece with a space, so later ones follow a line feed.
        line_feed, first = self._encode(["\n", pieces[0]], opening=False)
        rest = self._encode(["\n" + piece for piece in pieces[1:]], opening=False)
        for piece, ids in zip(pieces[1:], rest, strict=True):
            apart = ids[: len(line_feed)] == line_feed
            first += ids[len(line_feed) :] if apart else self._encode([piece], opening=False)[0]
        return first

    def _encode(self, texts: list[str], *, opening: bool) -> list[list[int]]:
        try:
            "".join(texts).encode()
        except UnicodeEncodeError as error:
            found = ascii(error.object[error.start])
            raise ZooError(f"the prompt is not valid Unicode: it holds {found}") from error
        # Unlike `encode`, this lets other threads run meanwhile.
        return [one.ids for one in self.backend.encode_batch(texts, add_special_tokens=opening)]

    def render(self, messages: Any, tools: Any, arguments: Mapping[str, Any]) -> str:
        """The chat in `template`, with the assistant's turn opened after it."""
        apply = self._tokenizer.apply_chat_template
        for name in arguments.keys() & {"messages", *inspect.signature(apply).parameters}:
            raise ArgumentError(f"chat_template_kwargs cannot set {name}", "chat_template_kwargs")
        named = self.template if isinstance(self.template, str) else None
        settings = {"chat_template": named, "tokenize": False, "add_generation_prompt": True}
        try:
            return str(apply(messages, tools, **settings, **arguments))
        except Exception as error:  # a template can raise anything
            raise ZooError(f"the checkpoint's chat template failed: {first_line(error)}") from error

    def decode(self, token_ids: Sequence[int], *, special: bool = False) -> str:
        return str(self.backend.decode(token_ids, skip_special_tokens=not special))

    def bytes_of(self, token_id: int) -> bytes:
        """One token's share of the UTF-8 text, which may be a part of a character."""
        name: str = self.backend.id_to_token(token_id) or ""
        text = self.decode([token_id], special=True)
        if fallback := _FALLBACK_BYTE.fullmatch(name):
            return bytes.fromhex(fallback[1])
        if "\ufffd" in text and set(name) <= _byte_of().keys():
            return bytes(_byte_of()[char] for char in name)
        # SentencePiece's decoder drops the space that starts a text.
        return (name.replace("\u2581", " ") if name.startswith("\u2581") else text).encode()


@cache
def _byte_of() -> dict[str, int]:
    """The alphabet of byte-level tokenizers."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    return {char: byte for byte, char in bytes_to_unicode().items()}
