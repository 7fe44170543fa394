"""Within one stitch, find accesses that overlap, where one writes and no path joins their tasks."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from graphlib import TopologicalSorter

from zoo_ascend.arguments import overlapping
from zoo_ascend.races.accesses import Access, Operand, StitchAccesses
from zoo_ascend.races.findings import Race, RaceKind
from zoo_ascend.races.regions import overlaps
from zoo_ascend.stitching import Stitch

_BARRIER = "`for _ in pypto.loop(1, submit_before_loop=True):`"
_KINDS: dict[tuple[bool, bool], RaceKind] = {
    (True, False): "read after write",
    (False, True): "write after read",
    (True, True): "write after write",
}

Use = tuple[Access, int]  # an access, and one task that makes it


class StitchSearch:
    """Sets of tasks are the bits of an int, since a stitch can have tens of thousands."""

    def __init__(self, stitch: Stitch, accesses: StitchAccesses) -> None:
        self._stitch, self._accesses = stitch, accesses
        self._names = list(stitch)
        self._bit = {name: 1 << index for index, name in enumerate(stitch)}
        self._before, self._after = self._reachable()
        self._pairs = list(_overlapping_pairs(accesses.all()))
        self._writers: dict[Access, list[int]] = defaultdict(list)
        for write, other in self._pairs:
            self._writers[other] += write.tasks
        self._value_of = cache(self._value)

    def races(self) -> Iterator[tuple[Race, bool]]:
        """Each race, and whether it is harmless. Each pair of lines gives one of either at most."""
        tasks_of = cache(lambda access: sum(self._bit[task] for task in set(access.tasks)))
        found = set()
        for write, other in self._pairs:
            if write.port.is_atomic and other.port.is_atomic:
                continue
            for task in write.tasks:
                ordered = self._before[task] | self._bit[task] | self._after[task]
                for rival in self._members(tasks_of(other) & ~ordered):
                    if self._are_separate_scatters((write, task), (other, rival)):
                        continue
                    harmless = self._write_the_same((write, task), (other, rival))
                    first, second = sorted([(write, task), (other, rival)], key=_program_order)
                    key = [(a.name, a.port.line, a.port.writes) for a, _ in (first, second)]
                    if (*key, harmless) not in found:
                        found.add((*key, harmless))
                        yield self._race(first, second, harmless), harmless
                    if not harmless:
                        break

    def _reachable(self) -> tuple[dict[int, int], dict[int, int]]:
        """For each task, all that a path puts before it, and all that one puts after it."""
        successors = {name: task.successors for name, task in self._stitch.items()}
        last_first = list(TopologicalSorter(successors).static_order())
        before, after = dict.fromkeys(successors, 0), dict.fromkeys(successors, 0)
        for name in last_first:
            for successor in successors[name]:
                after[name] |= after[successor] | self._bit[successor]
        for name in reversed(last_first):
            for successor in successors[name]:
                before[successor] |= before[name] | self._bit[name]
        return before, after

    def _members(self, tasks: int) -> Iterator[int]:
        while tasks:
            index = tasks.bit_length() - 1
            yield self._names[index]
            tasks ^= 1 << index

    def _are_separate_scatters(self, a: Use, b: Use) -> bool:
        """Two scatters are assumed to have different indices, unless they load the same ones."""
        if not all(access.port.is_indexed and access.port.writes for access, _ in (a, b)):
            return False
        mine, theirs = (
            [(o.address, o.numbers) for o in self._accesses.operands[task] if o.port.feeds_indices]
            for _, task in (a, b)
        )
        return not mine or mine != theirs

    def _write_the_same(self, a: Use, b: Use) -> bool:
        """Whether both run the same code on the same inputs, to store the same result."""
        if not b[0].port.writes or self._output_number(a) != self._output_number(b):
            return False
        if a[0].region != b[0].region or self._stitch[a[1]].leaf != self._stitch[b[1]].leaf:
            return False
        return self._value_of(a[1]) == self._value_of(b[1])

    def _output_number(self, use: Use) -> int:
        own = [self._accesses.by_operand[operand] for operand in self._accesses.operands[use[1]]]
        return own.index(use[0])

    def _value(self, task: int) -> int:
        """Equal for two runs of one task's code on the same inputs."""
        inputs = [
            (operand.numbers, self._content(operand, task))
            for operand in self._accesses.operands[task]
            if not operand.port.writes
        ]
        return hash((self._stitch[task].leaf, self._accesses.scalars[task], *inputs))

    def _content(self, operand: Operand, task: int) -> object:
        """Equal where two tasks surely load the same values."""
        access = self._accesses.by_operand[operand]
        writers = self._writers[access] if access else []
        if all(_body(writer) < _body(task) for writer in writers):
            return operand.address
        feeding = [w for w in writers if _body(w) == _body(task) and self._precedes(w, task)]
        if access and access.argument is None and feeding:  # each body has its own workspace
            return frozenset(map(self._value_of, feeding))
        return "changing", task

    def _precedes(self, earlier: int, later: int) -> bool:
        return bool(self._before[later] & self._bit[earlier])

    def _race(self, first: Use, second: Use, harmless: bool) -> Race:
        (a, _), (b, _) = first, second
        assumption = None
        if any(access.port.computed_offsets for access in (a, b)):
            assumption = "A core computes an offset, so it is assumed that it may have any value."
        elif a.port.is_indexed or b.port.is_indexed:
            assumption = "It is assumed that the indices of a gather or a scatter may reach there."
        return Race(
            kind=_KINDS[a.port.writes, b.port.writes],
            tensor="/".join(dict.fromkeys(filter(None, (a.name, b.name)))) or "a local",
            region=str(a.region.within(b.region)),
            first=a.port.line,
            second=b.port.line,
            cure=self._cure(first, second, harmless),
            assumption=assumption,
        )

    def _cure(self, first: Use, second: Use, harmless: bool) -> str:
        (a, earlier), (b, later) = first, second
        if harmless:
            return "Both write the same values, so the result is right: write them only once."
        bodies = [self._stitch[task].place[0] for task in (earlier, later)]
        if _body(earlier) == _body(later):
            cure = f"Put the second in a loop of its own, under {_BARRIER}, or use another tensor."
        elif bodies[0] == bodies[1]:
            cure = f"Put the loop's body under {_BARRIER}, so that each iteration waits."
        else:
            cure = f"Put the second under {_BARRIER}, which waits for all earlier tasks."
        if a.argument != b.argument:
            return f"PyPTO cannot know that two arguments share memory. {cure}"
        return cure


def _overlapping_pairs(accesses: Iterable[Access]) -> Iterator[tuple[Access, Access]]:
    """Each write, with each access that shares a byte with it."""
    by_buffer: dict[int, list[Access]] = defaultdict(list)
    for access in accesses:
        by_buffer[access.buffer].append(access)
    for own in by_buffer.values():
        for group in overlapping([access.region.span for access in own]):
            near = [own[index] for index in group]
            if writes := [index for index, access in enumerate(near) if access.port.writes]:
                for write, other in overlaps([access.region for access in near], writes):
                    yield near[write], near[other]


def _body(task: int) -> int:
    """A task's id holds its loop body's place in the stitch, above its own number."""
    return task >> 20


def _program_order(use: Use) -> tuple[int, int, bool]:
    """Within a loop body only the lines tell, and a statement reads before it writes."""
    access, task = use
    return _body(task), int(access.port.line.rpartition(":")[2]), access.port.writes
