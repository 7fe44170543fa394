"""A checkpoint's tokenizer and chat template."""

from pathlib import Path
from typing import Any

from zoo_core.checkpoint.files import check_present
from zoo_core.errors import ZooError, first_line

_FILE = "tokenizer.json"


def has_tokenizer(folder: Path) -> bool:
    return any(path.name == _FILE for path in folder.iterdir())


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        # Not AutoTokenizer: this class takes tokenizer.json as it is, and runs no remote code.
        from transformers import PreTrainedTokenizerFast

        check_present(folder / _FILE)
        try:
            self._tokenizer: Any = PreTrainedTokenizerFast.from_pretrained(folder)
        except Exception as error:  # tokenizers raises plain Exception
            raise ZooError(f"cannot load the tokenizer in {folder}: {first_line(error)}") from error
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
