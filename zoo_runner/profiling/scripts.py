"""The simulated time of each kernel that a script launched on the stand-in card."""

from collections import defaultdict
from dataclasses import dataclass

from zoo_ascend.timing.topology import without_data

from zoo_ascend.graph.call import Call
from zoo_core.errors import ZooError
from zoo_core.plugin.kernel import Kernel
from zoo_runner.profiling.kernels import KernelProfile, profile_calls


@dataclass(frozen=True)
class TimedKernel:
    name: str
    source: str
    launches: list[KernelProfile]

    @property
    def microseconds(self) -> float:
        return sum(launch.microseconds for launch in self.launches)

    @property
    def bound(self) -> str:
        """That of its longest launch."""
        return max(self.launches, key=lambda launch: launch.estimate_cycles).bound


class ScriptProfile:
    def __init__(self) -> None:
        self._calls: dict[Kernel, list[Call]] = defaultdict(list)

    def note(self, call: Call) -> None:
        self._calls[call.kernel].append(without_data(call))

    def timed(self) -> tuple[list[TimedKernel], list[ZooError]]:
        """The longest first, and why any kernel could not be timed."""
        by_source: dict[tuple[str, str], list[KernelProfile]] = defaultdict(list)
        errors = []
        for calls in self._calls.values():  # a factory makes many kernels of one source
            name, source = calls[0].signature.name, calls[0].signature.source
            try:
                profiles = profile_calls([(name, call) for call in calls])
                by_source[name, source] += profiles
            except ZooError as error:
                errors.append(error)
        kernels = [TimedKernel(*key, launches) for key, launches in by_source.items()]
        return sorted(kernels, key=lambda kernel: -kernel.microseconds), errors
