"""A validation's inputs and reference outputs, stored so that they can be replayed elsewhere.

docs/validation.md describes the format. A change to it needs a new version, and must still read
the old ones.
"""

import hashlib
import json
import os
import tempfile
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from zoo_core.errors import ZooError, first_line
from zoo_core.host import progress
from zoo_core.reference import Reference, Selection, StageReference
from zoo_core.reference.activations import OnDemand
from zoo_core.runtime.checkpoint.files import check_present, read_json
from zoo_core.runtime.checkpoint.shards import read_headers
from zoo_core.validation.setup import Prepared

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


def fingerprint(run: Prepared) -> dict[str, Any]:
    """All that the reference's outputs depend on. It holds no path or time, so it can travel."""
    progress.status("Hashing the weights")
    work = run.workload
    return {
        "weights": _digest_of(*sorted({h.file for h in read_headers(run.folder).values()})),
        "config": _digest_of_json(dict(run.network.spec.config)),
        "layers": run.layers,
        "speculative": run.network.spec.drafting,
        "W8A8": run.network.spec.int8,
        "prompt lengths": work.prompt_lengths,
        "decode steps": work.decode_steps,
        "input tokens": _digest_of_json(work.sequences),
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


def save(
    folder: Path,
    identity: Mapping[str, Any],
    sequences: Sequence[Sequence[int]],
    reference: Reference,
) -> None:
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
                "main": _save_model(new, "main", reference),
                "draft": _save_model(new, "draft", reference.draft) if reference.draft else None,
                "files": {path.name: _digest_of(path) for path in sorted(new.iterdir())},
            }
            (new / _MANIFEST).write_text(json.dumps(manifest, indent=2))
            check_destination(folder)
            if folder.exists():
                folder.rename(Path(staging, "old"))
            new.rename(folder)
    except (OSError, SafetensorError) as error:
        raise ZooError(f"cannot save data in {folder}: {first_line(error)}") from error


def _save_model(folder: Path, name: str, reference: Reference) -> list[list[dict[str, Any]]]:
    """Returns each layer's stages in order, with their selections."""
    ends = {"embedding": reference.embedding, "logits": reference.logits}
    save_file(ends, folder / f"{name}.safetensors")
    described = []
    for number, stages in enumerate(reference.layers):
        tensors, layer = {}, []
        for stage, expected in stages.items():
            tensors[f"{stage}.output"] = expected.output
            if expected.added is not None:
                tensors[f"{stage}.added"] = expected.added
            for choice, selection in expected.selections.items():
                tensors[f"{stage}.{choice}.chosen"] = selection.chosen
                tensors[f"{stage}.{choice}.scores"] = selection.scores
            roundings = {choice: s.roundings for choice, s in expected.selections.items()}
            layer.append({"stage": stage, "selections": roundings})
        save_file(tensors, folder / f"{name}-{number}.safetensors")
        described.append(layer)
    return described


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


def load(folder: Path, identity: Mapping[str, Any]) -> Reference:
    manifest = _manifest(folder)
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
    draft = _load_model(folder, "draft", manifest["draft"], None) if manifest.get("draft") else None
    if len(manifest["main"]) != identity["layers"]:
        raise ZooError(f"{folder / _MANIFEST} is damaged: it does not list every layer")
    return _load_model(folder, "main", manifest["main"], draft)


def _load_model(
    folder: Path, name: str, described: list[list[dict[str, Any]]], draft: Reference | None
) -> Reference:
    def layer(number: int) -> dict[str, StageReference]:
        tensors = load_file(folder / f"{name}-{number}.safetensors")

        def stage(stage: str, selections: dict[str, int]) -> StageReference:
            choices = {
                choice: Selection(
                    chosen=tensors[f"{stage}.{choice}.chosen"],
                    scores=tensors[f"{stage}.{choice}.scores"],
                    roundings=roundings,
                )
                for choice, roundings in selections.items()
            }
            output, added = tensors[f"{stage}.output"], tensors.get(f"{stage}.added")
            return StageReference(output=output, added=added, selections=choices)

        return {entry["stage"]: stage(**entry) for entry in described[number]}

    ends = load_file(folder / f"{name}.safetensors")
    return Reference(layers=OnDemand(len(described), layer), draft=draft, **ends)
