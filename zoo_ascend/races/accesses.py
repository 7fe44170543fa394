"""What each task of a stitch reads and writes, from the runtime's log."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from zoo_ascend.arguments import Placement
from zoo_ascend.races.ports import Port, Ports
from zoo_ascend.races.regions import Region
from zoo_ascend.stitching import Stitch

WORKSPACE = -1
_OPERAND = re.compile(r"@\(rawidx:(\d+) attridx:(\d+)\), ([-\d, ]*)")
_ADDRESS = re.compile(r"(\w+)\(location")


class Operand(NamedTuple):
    """As the log gives it. `numbers` has its offsets, shape, whole shape and valid shape."""

    port: Port
    name: str
    address: int
    numbers: str


@dataclass(eq=False)
class Access:
    """A load or a store of one region, with every task that makes it."""

    port: Port
    name: str
    buffer: int  # as in `Placement`, or `WORKSPACE`
    argument: int | None
    region: Region
    tasks: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Memory:
    """A launch's arguments, by the addresses that the log has for them."""

    argument_at: Mapping[int, int]
    names: Sequence[str]
    placements: Sequence[Placement]
    written_buffers: Collection[int]

    def access(self, operand: Operand) -> Access | None:
        """None if it cannot race: it is empty, or nothing writes its buffer."""
        argument = self.argument_at.get(operand.address)
        buffer, address, name = WORKSPACE, operand.address, operand.name
        if argument is not None:  # the runtime had stand-ins, so go back to the caller's memory
            (buffer, address, _), name = self.placements[argument], self.names[argument]
            if buffer not in self.written_buffers:
                return None
        region = _region(operand, address)
        return Access(operand.port, name, buffer, argument, region) if region else None


class StitchAccesses:
    def __init__(
        self, stitch: Stitch, body_logs: Sequence[str], ports: Ports, memory: Memory
    ) -> None:
        self.operands: dict[int, list[Operand]] = {}
        self.scalars: dict[int, str] = {}
        """The rest of what each task is given, such as a loop's index that its code uses."""
        for log in body_logs:
            self._read_body(log, stitch, ports)
        self.by_operand: dict[Operand, Access | None] = {}
        for task, operands in self.operands.items():
            for operand in operands:
                if operand not in self.by_operand:
                    self.by_operand[operand] = memory.access(operand)
                if access := self.by_operand[operand]:
                    access.tasks.append(task)

    def all(self) -> list[Access]:
        return list(filter(None, self.by_operand.values()))

    def _read_body(self, log: str, stitch: Stitch, ports: Ports) -> None:
        tasks, _, tensors = log.partition("#rawTensorAddrs:")
        addresses = [int(address, 16) for address in _ADDRESS.findall(tensors)]
        for text in tasks.split("#taskID:")[1:]:
            task = stitch[name := int(text.partition(" ")[0])]
            if task.kind == "hub":
                continue
            listed, _, rest = text.partition("other attr:")
            found = _OPERAND.findall(listed)
            own = ports.of(task.place, tuple(int(attribute) for _, attribute, _ in found))
            self.scalars[name] = rest.partition("\n")[0]
            self.operands[name] = [
                Operand(port, label, addresses[int(tensor)], numbers)
                for port, label, (tensor, _, numbers) in zip(own, task.operands, found, strict=True)
                if port
            ]


def _region(operand: Operand, address: int) -> Region | None:
    """Where indices or a computed offset decide the place, it is all that they could reach."""
    port = operand.port
    unsigned = map(int, operand.numbers.replace(",", " ").split())
    numbers = [n - 2**64 if n >= 2**63 else n for n in unsigned]
    rank = len(numbers) // 4
    offsets, tile, shape, valid = (numbers[n * rank : (n + 1) * rank] for n in range(4))
    if port.swapped_axes:
        a, b = port.swapped_axes
        valid[a], valid[b] = valid[b], valid[a]
    sizes = [whole if size < 0 else size for size, whole in zip(tile, shape, strict=True)]
    sizes = [s if n in port.unknown_sizes else min(s, valid[n]) for n, s in enumerate(sizes)]
    if min(sizes) <= 0:
        return None
    start = [max(offset, 0) for offset in offsets]
    stop = [min(at + size, whole) for at, size, whole in zip(offsets, sizes, shape, strict=True)]
    for axis in range(rank) if port.is_indexed and port.writes else port.computed_offsets:
        start[axis], stop[axis] = 0, shape[axis]
    if any(a >= b for a, b in zip(start, stop, strict=True)):
        return None
    return Region(address, port.itemsize, tuple(shape), tuple(start), tuple(stop))
