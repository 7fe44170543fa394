"""A digest of a traced graph's content, by which results are kept between runs."""

import hashlib
from collections import defaultdict
from dataclasses import fields, is_dataclass
from functools import lru_cache
from itertools import count

from zoo_ascend.graph.ir import Graph, Port, Value

_PLACES = {"location", "source", "settings"}  # the settings' digest counts lines


@lru_cache(maxsize=1024)
def digest_of(graph: Graph, *, located: bool = True) -> str:
    """PyPTO numbers tensors and slots through a whole process, so they are numbered afresh.

    Unless it is `located`, it is the same wherever the kernel's source lies.
    """
    values: dict[Value, int] = defaultdict(count().__next__)
    slots: dict[int, int] = defaultdict(count().__next__)

    def plain(part: object) -> object:
        if isinstance(part, Value):
            if part in values:
                return values[part]
            name = "" if part.name.startswith("TENSOR_") else part.name
            return values[part], part.dtype, part.shape, part.valid, name
        if isinstance(part, Port):
            return plain(part.value), [slots[slot] for slot in part.slots]
        if is_dataclass(part):
            names = (field.name for field in fields(part))
            return [plain(getattr(part, name)) for name in names if located or name not in _PLACES]
        return [plain(item) for item in part] if isinstance(part, tuple) else part

    arguments = [(slots[slot], index) for slot, index in graph.argument_slots.items()]
    place = (graph.source, graph.settings) if located else ()
    content = graph.name, graph.arguments, arguments, place
    return hashlib.sha256(repr((content, plain(graph.nodes))).encode()).hexdigest()
