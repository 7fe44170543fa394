"""Folders that take a file or folder for each kernel."""

import re
from pathlib import Path

from zoo_core.errors import ZooError


def prepare_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise ZooError(f"{folder} is not empty: give a new folder")
    except OSError as error:
        raise ZooError(f"cannot write to {folder}: {error.strerror}") from error


def file_name(number: int, *words: str) -> str:
    return re.sub(r"[^\w-]", "_", "-".join([f"{number:02}", *words]))
