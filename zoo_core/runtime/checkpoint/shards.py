"""Find a checkpoint's safetensors files, and read their headers."""

from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from safetensors import SafetensorError, safe_open

from zoo_core.errors import ZooError, first_line
from zoo_core.runtime.checkpoint.files import check_present, read_json

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
_OTHER_FORMATS = (".bin", ".pt", ".pth", ".gguf")


@dataclass(frozen=True)
class Header:
    file: Path
    shape: tuple[int, ...]
    dtype: str  # safetensors' name for it


def indexed_shards(index: Path) -> list[str]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ZooError(f"{index} has no weight_map")
    for name in weight_map.values():
        if not isinstance(name, str) or not name.endswith(".safetensors") or "\0" in name:
            raise ZooError(f"{index} names {name!r}, which is not a safetensors file")
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise ZooError(f"{index} names {name!r}, which is outside the checkpoint's folder")
    return sorted(set(weight_map.values()))


def no_weights(where: object, names: list[str]) -> ZooError:
    message = f"{where} has no {SINGLE_FILE} or {INDEX_FILE}"
    if others := sorted(name for name in names if name.endswith(_OTHER_FORMATS)):
        message += f". zoo reads only safetensors, and never opens {others[0]}: convert it first"
    return ZooError(message)


def read_headers(folder: Path) -> dict[str, Header]:
    present = [path.name for path in folder.iterdir()]
    if SINGLE_FILE in present:
        names = [SINGLE_FILE]
    elif INDEX_FILE in present:
        names = indexed_shards(folder / INDEX_FILE)
    else:
        raise no_weights(folder, present)
    headers: dict[str, Header] = {}
    for name in names:
        for tensor, header in _headers_of(folder / name).items():
            if tensor in headers:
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
