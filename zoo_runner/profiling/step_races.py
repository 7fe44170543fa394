"""The race check of a model: the launches that a card would make in some steps, from a dry run."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from zoo_ascend.graph.call import Call
from zoo_ascend.graph.recording import trace, trace_ahead
from zoo_ascend.races.findings import LaunchCheck, Race
from zoo_ascend.races.launches import check_calls
from zoo_ascend.races.steering import early_read_races
from zoo_core.errors import ZooError
from zoo_core.host.tokens import random_tokens
from zoo_core.plugin.step import Chunk, pages_for
from zoo_runner.engine.variants import ChunkSizes
from zoo_runner.execution.dry_run import DryRun
from zoo_runner.execution.network import Network

# Past the thresholds of the listed models, such as a top-k of 2,048 keys, and the end of a page.
_CONTEXT = 2304


@dataclass(frozen=True)
class StepShape:
    name: str
    sizes: ChunkSizes
    is_decode: bool = False  # such a step is replayed, and with MTP each sequence has a draft

    def chunks(self, network: Network) -> list[Chunk]:
        """Cut to the model's context limit."""
        chunks: list[Chunk] = []
        pages = 0
        for slot, (new, context) in enumerate(self.sizes):
            end = min(context, network.config.context_limit)
            new = min(new + (self.is_decode and network.spec.drafting), end)
            (tokens,) = random_tokens([new], network.config.vocab_size, seed=slot)
            chunks.append(Chunk(tokens, end - new, range(pages, pages + pages_for(end)), slot))
            pages += pages_for(end)
        return chunks

    def described(self, network: Network) -> str:
        chunks = self.chunks(network)
        tokens, context = sum(len(c.token_ids) for c in chunks), max(c.end for c in chunks)
        size = "" if self.is_decode else f" of {tokens} tokens"
        return f"{self.name}{size} at contexts up to {context:,}"


def decode(batch: int) -> StepShape:
    contexts = [_CONTEXT - 131 * (n % 16) - n // 16 for n in range(batch)]
    return StepShape(f"a decode step of {batch}", [(1, context) for context in contexts], True)


RAGGED_PREFILL = StepShape("a ragged prefill", [(150, 150), (37, 37), (70, _CONTEXT)])
MIXED = StepShape("a mixed step", [*decode(3).sizes, (41, 41)])
VALIDATED_STEPS = (decode(16), RAGGED_PREFILL)


@dataclass(frozen=True)
class StepLaunch:
    step: StepShape
    layer: int | None
    name: str
    call: Call
    early_reads: list[Race]
    """Races with the launches before it, which its own check cannot see."""

    def with_early_reads(self, check: LaunchCheck) -> LaunchCheck:
        return replace(check, races=[*check.races, *self.early_reads])


def launches_of(network: Network, steps: Sequence[StepShape]) -> list[StepLaunch]:
    """`network` is a dry one. It must be `routed` if the launches are to be checked."""
    found = [launch for step in steps for launch in _launches(network, step)]
    trace_ahead(call for *_, call in found)
    launches: list[StepLaunch] = []
    stores: dict[object, str] = {}
    for step, layer, name, call in found:
        graph, buffers = trace(call), [tensor.untyped_storage() for tensor in call.tensors]
        written_earlier = {at: stores[own] for at, own in enumerate(buffers) if own in stores}
        early = list(early_read_races(graph, written_earlier)) if step.is_decode else []
        launches.append(StepLaunch(step, layer, name, call, early))
        stores |= {buffers[at]: line for at, line in graph.argument_stores.items()}
    return launches


def check_steps(
    network: Network, steps: Sequence[StepShape]
) -> list[tuple[StepLaunch, LaunchCheck]]:
    """It raises `ZooError` if a launch cannot be compiled."""
    launches = launches_of(network, steps)
    checked = []
    for launch, check in zip(launches, check_calls([one.call for one in launches]), strict=True):
        if isinstance(check, ZooError):
            raise check
        checked.append((launch, launch.with_early_reads(check)))
    return checked


def _launches(
    network: Network, step: StepShape
) -> Iterator[tuple[StepShape, int | None, str, Call]]:
    chunks = step.chunks(network)
    run = DryRun(network, chunks, fused=True)
    yield from ((step, None, *launch) for launch in run.embedding)
    for layer, *_ in network.layers_by_kind().values():
        yield from ((step, layer, *launch) for launch in run.layer(layer))
    joining = run.draft_input() if network.spec.drafting else []
    rows = sum(len(chunk.token_ids) for chunk in chunks) if step.is_decode else len(chunks)
    yield from ((step, None, *launch) for launch in (*joining, *run.head(rows)))
