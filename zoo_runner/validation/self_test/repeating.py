"""Run whole decode steps on the card many times, since a race shows only sometimes.

Each run must give what the same card gives with one op in each launch, and a wait after each. The
inputs take turns, so that what a racing task finds in memory is not the right value from last time.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from zoo_ascend.graph.call import Call
from zoo_ascend.npu import STAND_IN, Npu
from zoo_core.discovery.registry import Registry
from zoo_core.errors import ZooError
from zoo_core.host import progress
from zoo_core.host.cache import scratch_dir
from zoo_core.host.tokens import random_tokens
from zoo_core.plugin.config import flattened
from zoo_core.plugin.step import Chunk
from zoo_runner.checkpoint.synthetic import write_synthetic
from zoo_runner.engine.executor import Executor
from zoo_runner.engine.parallel import new_network
from zoo_runner.execution.build import Build
from zoo_runner.execution.graphs import npu
from zoo_runner.execution.launcher import Observer
from zoo_runner.execution.network import Network
from zoo_runner.execution.source import Source, resolve
from zoo_runner.validation.cases.twin import with_depth
from zoo_runner.validation.judging import metrics
from zoo_runner.validation.self_test.finding import ROUNDED_LIMIT, Finding, Probe

_RUNS, _RUNS_ON_THE_STAND_IN = 200, 6  # which runs in order, and slowly
_INPUTS = 3
_BATCH = 16
_LEAST_WIDTH = 2048  # the compiler splits tiles of such rows into many tasks
_EXPERTS = re.compile(r"n(um)?_(local_|routed_)?experts")
_MOST_EXPERTS, _MOST_VOCABULARY = 16, 1024


def repeated_steps() -> Iterator[Probe]:
    dense, moe = _one_layer(experts=False), _one_layer(experts=True)
    checks: list[tuple[str, Source | None, dict[str, Any]]] = [
        ("fused dense stages", dense, {}),
        ("fused MoE stages", moe, {}),
        ("a replayed graph", moe or dense, {"replay": True}),
    ]
    if dense and "tensor-parallel" in dense.plugin.family.supports:
        checks.append(("a collective on two cards", dense, {"replay": True, "ranks": 2}))
    for what, source, options in checks:
        if source:
            name = f"{what}, in {source.name}"
            yield name, partial(repeat, name, source, **options)


def _one_layer(*, experts: bool) -> Source | None:
    """Of the narrowest listed model that is wide enough, with fewer experts and tokens."""
    listed = []
    for _, model in Registry().models():
        config = flattened(model.config)
        if any(_EXPERTS.fullmatch(key) and config[key] for key in config) == experts:
            width = config.get("hidden_size", 0)
            listed.append((width < _LEAST_WIDTH, abs(width - _LEAST_WIDTH), model.name))
    if not listed:
        return None
    source = resolve(min(listed)[-1])
    config = {
        key: None if key.endswith("_token_id") else value
        for key, value in flattened(source.config).items()
        if key != "quantization_config"
    }
    config |= {key: min(config[key], _MOST_EXPERTS) for key in config if _EXPERTS.fullmatch(key)}
    config |= {"vocab_size": _MOST_VOCABULARY}
    if "first_k_dense_replace" in config:
        config["first_k_dense_replace"] = 0
    return replace(source, config=with_depth(config, 1))


class _OneAtATime(Observer):
    checks, fused = True, False

    def launching(self, name: str, call: Call) -> None:
        progress.status(name)


def repeat(
    name: str, source: Source, card: Npu, *, replay: bool = False, ranks: int = 1
) -> Finding | None:
    """None if there are too few cards."""
    if card.device.index + ranks > npu().device_count():
        return None
    runs = _RUNS_ON_THE_STAND_IN if card.name == STAND_IN else _RUNS
    network = Network(source.plugin, source.config, Build(), card)
    inputs = [random_tokens([2] * _BATCH, network.config.vocab_size, n) for n in range(_INPUTS)]
    with scratch_dir() as folder:
        write_synthetic(folder, source.config, network.layout, seed=0)
        with (
            _executor(network, folder, replay=False) as plain,
            network.launch.observed_by(_OneAtATime()),
        ):
            expected = [_decode(plain, tokens) for tokens in inputs]
        if ranks > 1:
            build = Build(tensor_parallel_size=ranks)
            network = new_network(source.plugin, source.config, build, card)
        errors = []
        with _executor(network, folder, replay=replay) as executor:
            for run in range(runs):
                progress.status(f"run {run + 1} of {runs}")
                ours = _decode(executor, inputs[run % _INPUTS])
                errors.append(float(metrics.relative_l2(ours, expected[run % _INPUTS]).max()))
            if replay and not executor.graph_runner.replayed:
                raise ZooError(f"no graph was replayed: the step {executor.graph_runner.obstacle}")
    if wrong := [run for run, error in enumerate(errors) if not error <= ROUNDED_LIMIT]:
        detail = (
            f"{len(wrong)} of {runs} runs differ from the ops one by one. In the first, run "
            f"{wrong[0] + 1}, a row is off by {errors[wrong[0]]:.2g} in relative L2."
        )
        return Finding(name, "differs", detail)
    return Finding(name, "agrees", f"all {runs} runs agree with the ops one by one", max(errors))


@contextmanager
def _executor(network: Network, folder: Path, *, replay: bool) -> Iterator[Executor]:
    with closing(network):
        executor = Executor(network, network.open(folder), replay=replay)
        executor.allocate(_BATCH, _BATCH)
        with executor.naming_faults():
            yield executor


def _decode(executor: Executor, sequences: Sequence[Sequence[int]]) -> Tensor:
    """The layer's output at each sequence's second token. The first clears any state."""
    for position in range(2):
        chunks = [Chunk([own[position]], position, [n], n) for n, own in enumerate(sequences)]
        batch, _ = executor.batch([(0, chunk) for chunk in chunks])
        hidden = executor.run(executor.plan(batch)).hidden
    return hidden[: len(sequences)].to("cpu", copy=True).flatten(1)
