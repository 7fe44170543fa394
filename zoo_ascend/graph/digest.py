"""A digest of a traced graph's content, by which results are kept between runs."""

import hashlib
from collections import defaultdict
from dataclasses import fields, is_dataclass
from functools import lru_cache
from itertools import count

from zoo_ascend.graph.ir import Graph, Port, Value


@lru_cache(maxsize=64)
def digest_of(graph: Graph) -> str:
    """PyPTO numbers tensors and slots through a whole process, so they are numbered afresh."""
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
            return [plain(getattr(part, field.name)) for field in fields(part)]
        return [plain(item) for item in part] if isinstance(part, tuple) else part

    arguments = [(slots[slot], index) for slot, index in graph.argument_slots.items()]
    content = graph.name, graph.source, graph.arguments, arguments, graph.settings
    return hashlib.sha256(repr((content, plain(graph.nodes))).encode()).hexdigest()
