"""Find a checkpoint's safetensors files, and read their headers and tensors."""

from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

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
UNDESCRIBED = (
    "An INT8 checkpoint needs ModelSlim's quant_model_description.json, "
    "or compressed-tensors' quantization_config in config.json"
)
_LEAST_MAPPED_BYTES = 2**26
_MAPPED_BYTES_PER_NAME = 2**14  # copying them takes longer than parsing one name in a header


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
    weights = sorted(name for name in present if fnmatchcase(name, "[!.]*.safetensors"))
    if not described and weights and all(fnmatchcase(n, _MODELSLIM_ENTRIES[1]) for n in weights):
        raise ZooError(f"{where} has {weights[0]}, but no quant_model_description.json")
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


class Shards:
    """A checkpoint's files. A page of one stays in memory for as long as the file is open.

    So they are closed now and then, but not for each tensor, since opening parses the whole header.
    """

    def __init__(self, folder: Path) -> None:
        self.headers = read_headers(folder)
        counts = Counter(header.file for header in self.headers.values())
        self._versions = {file: _version(file) for file in counts}
        most = max(counts.values(), default=0)
        self._most_bytes = max(_LEAST_MAPPED_BYTES, _MAPPED_BYTES_PER_NAME * most)
        self._open: dict[Path, Any] = {}
        self._bytes = 0

    def mapped(self, name: str, index: int | None = None) -> Tensor:
        """A tensor, or one entry of its first axis. It shares the file's memory."""
        file = self.headers[name].file
        if _version(file) != self._versions[file]:
            raise ZooError(f"{file} changed or went while it was read, at the tensor {name}")
        if file not in self._open:
            self._open[file] = safe_open(file, "pt")
        tensor: Tensor = self._open[file].get_tensor(name)
        tensor = tensor if index is None else tensor[index]
        self._bytes += tensor.nbytes
        if self._bytes > self._most_bytes:
            self._open, self._bytes = {}, 0
        return tensor


def _version(file: Path) -> object:
    with suppress(OSError):
        status = file.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns
    return None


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
