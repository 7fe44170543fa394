"""A reference's outputs as safetensors files, for goldens and for the cache."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from zoo_core.errors import ZooError, first_line
from zoo_core.reference import Reference, Selection, StageReference
from zoo_core.reference.activations import OnDemand

Layers = list[list[dict[str, Any]]]
"""Each layer's stages in order, with their selections."""

_CONTENTS = "contents.json"


def write(folder: Path, reference: Reference) -> dict[str, Layers | None]:
    """Returns the contents that `read` needs."""
    draft = _write_model(folder, "draft", reference.draft) if reference.draft else None
    return {"main": _write_model(folder, "main", reference), "draft": draft}


def read(folder: Path, contents: dict[str, Any]) -> Reference:
    draft = _read_model(folder, "draft", contents["draft"], None) if contents.get("draft") else None
    return _read_model(folder, "main", contents["main"], draft)


def keep(folder: Path, reference: Reference) -> None:
    try:
        (folder / _CONTENTS).write_text(json.dumps(write(folder, reference)))
    except (OSError, SafetensorError) as error:
        raise ZooError(f"cannot write to the cache folder {folder}: {first_line(error)}") from error


def read_kept(folder: Path) -> Reference:
    return read(folder, json.loads((folder / _CONTENTS).read_bytes()))


def _save(tensors: dict[str, Tensor | None], path: Path) -> None:
    save_file({name: t.contiguous() for name, t in tensors.items() if t is not None}, path)


def _write_model(folder: Path, name: str, reference: Reference) -> Layers:
    ends = {end: getattr(reference, end) for end in ("embedding", "logits", "head_input")}
    _save(ends, folder / f"{name}.safetensors")
    described = []
    for number, stages in enumerate(reference.layers):
        tensors, layer = {}, []
        for stage, expected in stages.items():
            for part in ("output", "added", "input"):
                tensors[f"{stage}.{part}"] = getattr(expected, part)
            for choice, selection in expected.selections.items():
                tensors[f"{stage}.{choice}.chosen"] = selection.chosen
                tensors[f"{stage}.{choice}.scores"] = selection.scores
            tensors |= {f"{stage}.received.{key}": t for key, t in expected.received.items()}
            roundings = {choice: s.roundings for choice, s in expected.selections.items()}
            layer.append({"stage": stage, "selections": roundings})
        _save(tensors, folder / f"{name}-{number}.safetensors")
        described.append(layer)
    return described


def _read_model(folder: Path, name: str, described: Layers, draft: Reference | None) -> Reference:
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
            handed = f"{stage}.received."
            return StageReference(
                output=tensors[f"{stage}.output"],
                added=tensors.get(f"{stage}.added"),
                input=tensors.get(f"{stage}.input"),
                selections=choices,
                received={k.removeprefix(handed): t for k, t in tensors.items() if handed in k},
            )

        return {entry["stage"]: stage(**entry) for entry in described[number]}

    ends = load_file(folder / f"{name}.safetensors")
    return Reference(layers=OnDemand(len(described), layer), draft=draft, **ends)
