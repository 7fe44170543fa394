"""Find a checkpoint's safetensors files, and read their headers."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

from safetensors import SafetensorError, safe_open

from zoo_core.errors import ZooError, first_line
from zoo_runner.checkpoint.files import check_present, read_json

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
INDEXES = "*.safetensors.index.json"
FLOATS = ("BF16", "F16", "F32", "F64")
DESCRIPTIONS = "quant_model_description*.json"
_MODELSLIM_ENTRIES = (
    "quant_model_weight*.safetensors.index.json",
    "quant_model_weight*.safetensors",
)
_OTHER_FORMATS = (".bin", ".pt", ".pth", ".gguf")


@dataclass(frozen=True)
class Header:
    file: Path
    shape: tuple[int, ...]
    dtype: str  # safetensors' name for it

    def require_shape(self, name: str, shape: tuple[int, ...]) -> None:
        if self.shape != shape:
            raise ZooError(
                f"tensor {name} in {self.file} has shape {list(self.shape)}, "
                f"but config.json makes it {list(shape)}"
            )

    def require_dtype(self, name: str, dtypes: Collection[str]) -> None:
        if self.dtype not in dtypes:
            raise ZooError(
                f"tensor {name} in {self.file} is {self.dtype}, not one of {', '.join(dtypes)}"
            )


def weight_map(index: Path) -> dict[str, str]:
    """The file that holds each tensor."""
    files = read_json(index).get("weight_map")
    if not isinstance(files, dict) or not files:
        raise ZooError(f"{index} has no weight_map")
    for name in files.values():
        _require_inside(index, name, ".safetensors")
    return files


def _require_inside(source: object, name: object, *endings: str) -> None:
    if not isinstance(name, str) or not name.endswith(endings) or "\0" in name:
        raise ZooError(f"{source} names {name!r}, which is not a safetensors file")
    if name.startswith("/") or ("/" in name and ".." in PurePosixPath(name).parts):
        raise ZooError(f"{source} names {name!r}, which is outside the checkpoint's folder")


def entry_file(where: object, present: Collection[str], config: Mapping[str, Any]) -> str:
    """The one file of weights, or the index of several."""
    # ModelSlim's come first: it can leave a copy of the original model's index beside them.
    described = any(fnmatchcase(name, DESCRIPTIONS) for name in present)
    for pattern in (*_MODELSLIM_ENTRIES * described, SINGLE_FILE, INDEX_FILE):
        if pattern == SINGLE_FILE and (named := config.get("transformers_weights")) is not None:
            endings = ".safetensors", ".safetensors.index.json"
            _require_inside("transformers_weights in config.json", named, *endings)
            return str(named)
        found = sorted(name for name in present if fnmatchcase(name, pattern))
        if len(found) > 1:
            raise ZooError(f"{where} has both {found[0]} and {found[1]}, and no index names them")
        if found:
            return found[0]
    message = f"{where} has no {SINGLE_FILE} or {INDEX_FILE}"
    if others := sorted(name for name in present if name.endswith(_OTHER_FORMATS)):
        message += f". zoo reads only safetensors, and never opens {others[0]}: convert it first"
    raise ZooError(message)


def entry_in(folder: Path) -> Path:
    config = read_json(path) if (path := folder / "config.json").exists() else {}
    return folder / entry_file(folder, [path.name for path in folder.iterdir()], config)


def tensor_names(entry: Path) -> Collection[str]:
    return weight_map(entry) if entry.suffix == ".json" else _headers_of(entry)


def read_headers(folder: Path) -> dict[str, Header]:
    entry = entry_in(folder)
    if entry.suffix != ".json":
        return _headers_of(entry)
    files, headers = weight_map(entry), dict[str, Header]()
    for name in sorted(set(files.values())):
        for tensor, header in _headers_of(folder / name).items():
            # transformers keeps the last. That is safe only if the index means it too.
            if tensor in headers and files.get(tensor) != name:
                raise ZooError(f"tensor {tensor} is in both {headers[tensor].file.name} and {name}")
            headers[tensor] = header
    return headers


def _headers_of(path: Path) -> dict[str, Header]:
    check_present(path)
    try:
        with safe_open(path, "pt") as file:
            slices = {name: file.get_slice(name) for name in list(file.keys())}
            return {n: Header(path, tuple(s.get_shape()), s.get_dtype()) for n, s in slices.items()}
    except (SafetensorError, OSError) as error:
        raise ZooError(
            f"{path} is cut short or damaged ({path.stat().st_size:,} bytes): {first_line(error)}"
        ) from error
