"""Keep activations on disk, in a file that vanishes with the process."""

import tempfile
import weakref
from collections import defaultdict

import torch
from torch import Tensor

from zoo_core.host.cache import cache_dir, writing_to_the_cache


class Spill:
    def __init__(self) -> None:
        with writing_to_the_cache():
            self._file = tempfile.TemporaryFile(dir=cache_dir("scratch"))  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._places: dict[object, list[tuple[int, torch.Size, torch.dtype]]] = defaultdict(list)

    def __contains__(self, key: object) -> bool:
        return key in self._places

    def append(self, key: object, rows: Tensor) -> None:
        self._places[key].append((self._file.seek(0, 2), rows.shape, rows.dtype))
        with writing_to_the_cache():
            self._file.write(rows.flatten().numpy().data)
            self._file.flush()

    def pieces(self, key: object) -> list[Tensor]:
        pieces = []
        for offset, shape, dtype in self._places[key]:
            pieces.append(torch.empty(shape, dtype=dtype))
            self._file.seek(offset)
            self._file.readinto(pieces[-1].view(-1).numpy().data)
        return pieces

    def read(self, key: object) -> Tensor:
        return torch.cat(self.pieces(key))
