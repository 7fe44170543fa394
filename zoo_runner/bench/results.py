"""A deployment's latency and throughput, as `vllm bench serve` defines and names them."""

from dataclasses import dataclass

import numpy as np

from zoo_core.host import progress
from zoo_core.plugin.step import PAGE_SIZE
from zoo_runner.bench.deployments import Deployment
from zoo_runner.bench.load import Load, schedule
from zoo_runner.bench.step_times import step_microseconds
from zoo_runner.execution.dry_run import dry_network
from zoo_runner.execution.source import Source

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Result:
    """Simulated. The times for each output token are None if an answer has only one."""

    tensor_parallel_size: int
    data_parallel_size: int
    cards: int
    cache_tokens: int
    steps: int
    preemptions: int
    duration: float
    median_ttft_ms: float
    p99_ttft_ms: float
    median_tpot_ms: float | None
    p99_tpot_ms: float | None
    output_throughput: float
    request_throughput: float


def simulate(source: Source, deployment: Deployment, load: Load, *, replay: bool) -> Result:
    build = deployment.build
    ranks, groups = build.tensor_parallel_size, build.data_parallel_size
    progress.status(f"Scheduling the load, at tensor parallel {ranks} and data parallel {groups}")
    network = dry_network(source, build, routed=True)
    run = schedule(network, deployment.cache_size, load)
    clock = np.cumsum([0, *step_microseconds(network, run.steps, replay=replay)]) / 1000
    ttft = clock[run.first_token] - clock[run.sent]
    later_tokens, seconds = load.output_len - 1, float(clock[-1]) / 1000
    tpot = (clock[run.ended] - clock[run.first_token]) / max(later_tokens, 1)
    return Result(
        tensor_parallel_size=ranks,
        data_parallel_size=groups,
        cards=build.world_size,
        cache_tokens=deployment.cache_size.pages * PAGE_SIZE,
        steps=len(run.steps),
        preemptions=run.preemptions,
        duration=seconds,
        median_ttft_ms=float(np.median(ttft)),
        p99_ttft_ms=float(np.percentile(ttft, 99)),
        median_tpot_ms=float(np.median(tpot)) if later_tokens else None,
        p99_tpot_ms=float(np.percentile(tpot, 99)) if later_tokens else None,
        output_throughput=load.num_prompts * load.output_len / seconds,
        request_throughput=load.num_prompts / seconds,
    )
