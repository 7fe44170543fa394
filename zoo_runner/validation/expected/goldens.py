"""A validation's inputs and reference outputs, stored so that they can be replayed elsewhere.

docs/validation.md describes the format. A change to it needs a new version, and must still read
the old ones.
"""

import hashlib
import json
import os
import tempfile
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from zoo_core.errors import ZooError, first_line
from zoo_core.host import progress
from zoo_core.reference import Reference
from zoo_runner.checkpoint.files import check_present, read_json
from zoo_runner.checkpoint.shards import read_headers
from zoo_runner.validation.cases.case import Case
from zoo_runner.validation.expected import provenance, stored

FORMAT, FORMAT_VERSION = "zoo-goldens", 1
_MANIFEST = "manifest.json"


def _digest_of(*paths: Path) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(2**22):
                digest.update(block)
    return digest.hexdigest()


def _digest_of_json(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _fingerprint(case: Case, decode_steps: int) -> dict[str, Any]:
    """The data that the reference's outputs depend on. It has no path or time, so it can travel."""
    progress.status("Hashing the weights")
    texts, spec = case.workload.texts, case.network.spec
    return {
        "weights": _digest_of(*sorted({h.file for h in read_headers(case.folder).values()})),
        "config": _digest_of_json(dict(spec.config)),
        "layers": case.layers,
        "speculative": spec.drafting,
        "W8A8": spec.int8,
        "prompt lengths": [len(text) - decode_steps for text in texts],
        "decode steps": decode_steps,
        "input tokens": _digest_of_json(texts),
    }


def check_destination(folder: Path) -> None:
    """Only earlier goldens, and nothing beside them, are ever replaced."""
    try:
        folder.absolute().parent.mkdir(parents=True, exist_ok=True)
        present = {path.name for path in folder.iterdir()} if folder.exists() else set()
        tempfile.TemporaryFile(dir=folder.absolute().parent).close()
    except OSError as error:
        raise ZooError(f"cannot save data in {folder}: {error.strerror}") from error
    ours = {_MANIFEST, *_manifest(folder)["files"]} if _MANIFEST in present else set()
    if others := sorted(present - ours):
        raise ZooError(f"{folder} holds other files, such as {others[0]}: save to a new folder")


def save(folder: Path, case: Case, decode_steps: int, reference: Reference) -> None:
    identity, sequences = _fingerprint(case, decode_steps), case.workload.texts
    progress.status("Saving the reference's outputs")
    folder = folder.resolve()
    try:
        # Beside the destination, so that a rename makes it appear whole or not at all.
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=f".{folder.name}-") as staging:
            new = Path(staging, "new")
            new.mkdir()
            inputs = {str(number): torch.tensor(tokens) for number, tokens in enumerate(sequences)}
            save_file(inputs, new / "inputs.safetensors")
            manifest = {
                "format": FORMAT,
                "format_version": FORMAT_VERSION,
                "transformers": version("transformers"),
                "fingerprint": identity,
                "reference_code": _reference_digest(case),
                **stored.write(new, reference),
                "files": {path.name: _digest_of(path) for path in sorted(new.iterdir())},
            }
            (new / _MANIFEST).write_text(json.dumps(manifest, indent=2))
            check_destination(folder)
            if folder.exists():
                folder.rename(Path(staging, "old"))
            new.rename(folder)
    except (OSError, SafetensorError) as error:
        raise ZooError(f"cannot save data in {folder}: {first_line(error)}") from error


def _manifest(folder: Path) -> dict[str, Any]:
    manifest = read_json(folder / _MANIFEST)
    if manifest.get("format") != FORMAT:
        raise ZooError(f"{folder / _MANIFEST} was not written by --save-data")
    if manifest.get("format_version") != FORMAT_VERSION:
        raise ZooError(
            f"{folder} has format version {manifest.get('format_version')!r}, and this zoo reads "
            f"version {FORMAT_VERSION}: upgrade zoo"
        )
    parts = {"fingerprint": dict, "files": dict, "main": list}
    if missing := [key for key, kind in parts.items() if not isinstance(manifest.get(key), kind)]:
        raise ZooError(f"{folder / _MANIFEST} is damaged: it lacks {missing[0]}")
    return manifest


def load(folder: Path, case: Case, decode_steps: int) -> Reference:
    manifest, identity = _manifest(folder), _fingerprint(case, decode_steps)
    saved = manifest["fingerprint"]
    changed = [
        key if isinstance(value, str) else f"{key} ({saved.get(key)} then, {value} now)"
        for key, value in identity.items()
        if saved.get(key) != value
    ]
    if changed:
        raise ZooError(f"the goldens in {folder} are stale. Changed since: {', '.join(changed)}")
    for name, digest in manifest["files"].items():
        path = folder / os.path.basename(name)
        check_present(path)
        if _digest_of(path) != digest:
            raise ZooError(f"{path} is damaged: it does not match the manifest's hash")
    if len(manifest["main"]) != identity["layers"]:
        raise ZooError(f"{folder / _MANIFEST} is damaged: it does not list every layer")
    return stored.read(folder, manifest)


def warnings(folder: Path, case: Case) -> list[str]:
    """The goldens still replay after the code that made them changed, but the user must know."""
    manifest, found = _manifest(folder), []
    if (then := manifest.get("transformers")) != (now := version("transformers")):
        found.append(f"The goldens were saved with transformers {then}, and this is {now}.")
    if "reference_code" not in manifest:
        found.append("The goldens do not record the plugin's reference, which may have changed.")
    elif manifest["reference_code"] != _reference_digest(case):
        found.append("The plugin's reference has changed since the goldens were saved.")
    return [f"{warning} Save them again to be sure." for warning in found]


def _reference_digest(case: Case) -> str:
    return provenance.digest_of_sources(provenance.ReferenceCode(case.network.plugin).own_files)
