"""The tilings that `zoo tune` found, which a plugin ships as `tiles.json` in its package."""

import inspect
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

import pydantic

from zoo_core.discovery.registry import Plugin
from zoo_core.errors import ZooError
from zoo_core.ops.tiles import tile_rows_for
from zoo_core.plugin.kernel import Kernel
from zoo_runner.checkpoint.files import read_json
from zoo_runner.execution.fusion import Edges, FusionKey

Tiling = Mapping[str, int]


class TilingKey(pydantic.BaseModel, frozen=True):
    """An op at some sizes, in launches whose rows take a tile of `rows`."""

    op: str
    sizes: str
    rows: int

    @classmethod
    def of(cls, kernel: Kernel, rows: int) -> "TilingKey":
        """Sizes at their defaults are left out, so that an op can gain an option."""
        op = kernel.op
        assert op
        assert op.kernel_for
        declared = inspect.signature(op.kernel_for).parameters
        sizes = (
            f"{name}={size}"
            for name, size in op.sizes.items()
            if name not in op.tilings and size != declared[name].default
        )
        return cls(op=op.name, sizes=", ".join(sizes), rows=tile_rows_for(rows))


class _Entry(pydantic.BaseModel):
    case: TilingKey
    tiling: dict[str, pydantic.PositiveInt]


class _EdgesEntry(pydantic.BaseModel):
    launch: str
    rows: int
    digest: str
    ops: list[pydantic.PositiveInt]


class _File(pydantic.BaseModel):
    format_version: Literal[1, 2]  # 2 only if it has edges, so that earlier releases read the rest
    tiles: list[_Entry]
    edges: list[_EdgesEntry] = []


@dataclass(frozen=True)
class Tiles:
    by_case: Mapping[TilingKey, Tiling] = field(default_factory=dict)
    edges: Edges = field(default_factory=dict)

    @classmethod
    def read(cls, file: Path) -> "Tiles":
        if not file.exists():
            return cls()
        try:
            stored = _File.model_validate(read_json(file))
        except pydantic.ValidationError as error:
            problem = error.errors()[0]
            key = ".".join(map(str, problem["loc"]))
            raise ZooError(f"{file}: {key}: {problem['msg']}. `zoo tune` writes it") from error
        edges = {FusionKey(e.launch, e.rows, e.digest): e.ops for e in stored.edges}
        return cls({entry.case: entry.tiling for entry in stored.tiles}, edges)

    def to_json(self) -> str:
        ordered = sorted(self.by_case.items(), key=lambda pair: (*vars(pair[0]).values(),))
        entries = [_Entry(case=case, tiling=dict(tiling)) for case, tiling in ordered if tiling]
        edges = [_EdgesEntry(**k._asdict(), ops=[*v]) for k, v in sorted(self.edges.items()) if v]
        stored = _File(format_version=2 if edges else 1, tiles=entries, edges=edges)
        return stored.model_dump_json(indent=2, exclude_defaults=True) + "\n"

    def applied_to(self, kernel: Kernel, rows: int) -> Kernel:
        """An entry that names a value which the op no longer offers is left out."""
        if not (self.by_case and kernel.op and kernel.op.tilings):
            return kernel
        tiling = self.by_case.get(TilingKey.of(kernel, rows), {})
        offered = all(value in kernel.op.tilings.get(name, ()) for name, value in tiling.items())
        return retiled(kernel, tiling) if offered else kernel


def retiled(kernel: Kernel, tiling: Tiling) -> Kernel:
    """The kernel's own op in another tiling, with the same naive version."""
    if not (tiling and kernel.op and kernel.op.kernel_for):
        return kernel
    return replace(kernel.op.kernel_for(**{**kernel.op.sizes, **tiling}), naive=kernel.naive)


def tiling_of(kernel: Kernel) -> Tiling:
    """The tiling options of its op that are not at their defaults."""
    if not ((op := kernel.op) and op.kernel_for):
        return {}
    declared = inspect.signature(op.kernel_for).parameters
    return {name: op.sizes[name] for name in op.tilings if op.sizes[name] != declared[name].default}


def tiles_file(plugin: Plugin) -> Path:
    """Beside the module that its entry point names."""
    return _folder(plugin.distribution, plugin.entry_point) / "tiles.json"


@cache
def _folder(package: str, entry_point: str) -> Path:
    for point in entry_points(group="zoo", name=entry_point):
        if point.dist and point.dist.name == package and (found := find_spec(point.module)):
            return Path(found.origin or "").parent
    return Path(os.devnull)  # it is not installed, so it ships nothing
