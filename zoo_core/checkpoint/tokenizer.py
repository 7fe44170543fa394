"""A checkpoint's tokenizer and chat template."""

import json
from pathlib import Path
from typing import Any

from zoo_core.cache import scratch_dir
from zoo_core.checkpoint.files import read_json, read_text
from zoo_core.errors import ZooError, first_line

_FILE = "tokenizer.json"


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
    def __init__(self, folder: Path) -> None:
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

    def encode(self, text: str, *, chat: bool = False) -> list[int]:
        """With `chat`, the text is a user's turn, and the assistant's is opened after it."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ZooError(f"the prompt is not valid Unicode at character {error.start}") from error
        if chat:
            text = self._as_turn(text)
        # A template writes the opening token itself.
        return list(self._tokenizer.encode(text, add_special_tokens=not chat, verbose=False))

    def _as_turn(self, text: str) -> str:
        if not self._tokenizer.chat_template:
            raise ZooError("this checkpoint has no chat template: use --raw to continue the text")
        turns = [{"role": "user", "content": text}]
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    turns, tokenize=False, add_generation_prompt=True
                )
            )
        except Exception as error:  # a template can raise anything
            raise ZooError(f"the checkpoint's chat template failed: {first_line(error)}") from error

    def decode(self, token_ids: list[int]) -> str:
        return str(self._tokenizer.backend_tokenizer.decode(token_ids, skip_special_tokens=True))
