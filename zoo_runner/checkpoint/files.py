"""The small JSON files of a checkpoint folder."""

import codecs
import json
from pathlib import Path
from typing import Any

from zoo_core.errors import ZooError

_LFS_POINTER = b"version https://git-lfs"


def check_present(path: Path) -> None:
    """Raise unless the file is there, with its own contents."""
    try:
        with path.open("rb") as file:
            start = file.read(len(_LFS_POINTER))
    except FileNotFoundError as error:
        problem = "is a link to a missing file" if path.is_symlink() else "is missing"
        raise ZooError(f"{path} {problem}") from error
    except OSError as error:
        raise ZooError(f"cannot read {path}: {error.strerror}") from error
    if start == _LFS_POINTER:
        raise ZooError(f"{path} is only a Git LFS pointer: run `git lfs pull` to get the file")


def read_json(path: Path) -> dict[str, Any]:
    check_present(path)
    try:
        content = json.loads(path.read_bytes())  # from bytes, it detects UTF-16 and a BOM
    except (ValueError, RecursionError) as error:
        raise ZooError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ZooError(f"{path} must hold a JSON object, not a {type(content).__name__}")
    return content


def read_text(path: Path) -> str:
    """UTF-8, or UTF-16 with a byte-order mark; any system's line ends become line feeds."""
    try:
        data = path.read_bytes()
        utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if utf16 else "utf-8-sig")
    except OSError as error:
        raise ZooError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise ZooError(f"{path} is not UTF-8 at byte {error.start}: save it as UTF-8") from error
    if "\0" in text:
        raise ZooError(f"{path} is not UTF-8 text, since it has NUL bytes: save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def generation_config(folder: Path) -> dict[str, Any]:
    path = folder / "generation_config.json"
    return read_json(path) if path.exists() else {}


def stop_ids(folder: Path) -> set[int]:
    """Every end token that either config names."""
    ids: set[int] = set()
    for path in (folder / "config.json", folder / "generation_config.json"):
        settings = read_json(path) if path.exists() else {}
        for section in (settings, settings.get("text_config") or {}):
            value = section.get("eos_token_id")
            listed = [] if value is None else value if isinstance(value, list) else [value]
            if not all(type(token) is int for token in listed):
                raise ZooError(f"{path}: eos_token_id must be token ids, not {value!r}")
            ids.update(listed)
    return ids
