"""Checkpoints on the Hugging Face hub. Only configs, tokenizers and safetensors are fetched."""

import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub.errors import GatedRepoError, RevisionNotFoundError
from huggingface_hub.utils.tqdm import tqdm

from zoo_core.errors import ZooError, first_line
from zoo_core.host import progress
from zoo_core.host.resources import require_disk
from zoo_runner.checkpoint import shards
from zoo_runner.checkpoint.files import read_json

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_SMALL_FILES = [
    *("config.json", "generation_config.json", "chat_template.jinja", "adapter_config.json"),
    *(shards.INDEXES, shards.DESCRIPTIONS),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
]


class _Silent(tqdm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{**kwargs, "disable": True})  # type: ignore[no-untyped-call]


def is_hub_id(text: str) -> bool:
    return _HUB_ID.fullmatch(text) is not None


def _reason(error: Exception) -> str:
    """The hub's own words. The first line of an HTTP error holds only its status."""
    said = getattr(error, "server_message", None)
    return (" ".join(said.split()) if said else first_line(error)).rstrip(".")


@dataclass(frozen=True)
class Repository:
    name: str
    revision: str | None

    def __str__(self) -> str:
        return f"{self.name}@{self.revision}" if self.revision else self.name

    def config_file(self) -> Path:
        with self._explained():
            return Path(hub.hf_hub_download(self.name, "config.json", revision=self.revision))

    def small_files(self) -> Path:
        """A folder with all but the weights."""
        self.config_file()  # whose errors say more, and are not hidden by what is cached
        with self._explained():
            small = hub.snapshot_download(
                self.name, revision=self.revision, allow_patterns=_SMALL_FILES, tqdm_class=_Silent
            )
        return Path(small)

    def tensor_names(self, folder: Path) -> Collection[str]:
        """`folder` is `small_files`. Weights are fetched only if the hub shows no header."""
        with self._explained():
            entry = self._entry(folder)
            if (names := self._names_ahead(entry, folder)) is not None:
                return names
            self._fetch([entry], folder.name)
            return shards.tensor_names(folder / entry)

    def download(self, check: Callable[[Collection[str]], object] | None = None) -> Path:
        """`check` sees the tensors' names first, and may refuse them."""
        folder = self.small_files()
        commit = folder.name  # so that a push during the download cannot mix two versions
        with self._explained():
            entry = self._entry(folder)
            indexed = entry.endswith(".json")
            files = sorted({*shards.weight_map(folder / entry).values()}) if indexed else [entry]
            if wanted := [name for name in files if not (folder / name).exists()]:
                if check and (names := self._names_ahead(entry, folder)) is not None:
                    check(names)
                self._fetch(wanted, commit)
        return folder

    def _entry(self, folder: Path) -> str:
        with suppress(ZooError):  # what is here needs no network
            entry = str(shards.entry_in(folder).relative_to(folder))
            may_be_stale = entry == shards.INDEX_FILE and any(folder.glob(shards.DESCRIPTIONS))
            if not may_be_stale or any(folder.glob("*.safetensors")):
                return entry
        listed = hub.list_repo_files(self.name, revision=folder.name)
        return shards.entry_file(self, listed, read_json(folder / "config.json"))

    def _names_ahead(self, entry: str, folder: Path) -> Collection[str] | None:
        if (folder / entry).exists():
            return shards.tensor_names(folder / entry)
        try:
            header = hub.parse_safetensors_file_metadata(self.name, entry, revision=folder.name)
        except Exception:  # a mirror may not serve a part of a file
            return None
        return header.tensors.keys()

    def _fetch(self, names: list[str], commit: str) -> None:
        urls = [hub.hf_hub_url(self.name, name, revision=commit) for name in names]
        size = sum(hub.get_hf_file_metadata(url).size or 0 for url in urls)
        require_disk(size, Path(hub.constants.HF_HUB_CACHE), f"downloading {self}")
        progress.notice(f"Downloading {self}: {size / 1e9:.2f} GB")
        for name in names:
            hub.hf_hub_download(self.name, name, revision=commit)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except ZooError:
            raise
        except GatedRepoError as error:
            raise ZooError(
                f"{self.name} is gated on the Hugging Face hub: {_reason(error)}. Ask for access "
                "on its page there, then log in with `hf auth login`, or set HF_TOKEN."
            ) from error
        except RevisionNotFoundError as error:
            raise ZooError(
                f"{self.name} has no branch, tag or commit {self.revision!r} on the Hugging Face "
                f"hub: {_reason(error)}."
            ) from error
        except Exception as error:  # the client raises its own errors, and its HTTP library's
            raise ZooError(
                f"the Hugging Face hub did not provide {self}, and no folder has that name: "
                f"{_reason(error)}. "
                "If you have the checkpoint, give its folder with --weights."
            ) from error
