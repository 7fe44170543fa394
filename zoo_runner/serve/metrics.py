"""What `/metrics` shows Prometheus."""

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from zoo_runner.engine.engine import Engine
from zoo_runner.engine.request import Request

_WAITS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100)


class Metrics(Collector):
    def __init__(self, engine: Engine, backlog: Callable[[], int]) -> None:
        """`backlog` counts the waiting requests that the scheduler does not have yet."""
        self._backlog = backlog
        self._scheduler, self._graph_runner = engine.scheduler, engine.executor.graph_runner
        self.registry = registry = CollectorRegistry()
        registry.register(self)
        self._requests = Counter("zoo_requests", "Ended requests.", ["outcome"], registry=registry)
        self._tokens = Counter("zoo_tokens", "Of ended requests.", ["kind"], registry=registry)
        self.first_token = Histogram(
            "zoo_time_to_first_token_seconds", "From arrival.", buckets=_WAITS, registry=registry
        )

    def collect(self) -> Iterator[Metric]:
        scheduler, pool = self._scheduler, self._scheduler.pool
        yield GaugeMetricFamily("zoo_requests_running", "Holding pages.", len(scheduler.running))
        waiting = len(scheduler.waiting) + self._backlog()
        yield GaugeMetricFamily("zoo_requests_waiting", "For pages or their turn.", waiting)
        yield GaugeMetricFamily("zoo_cache_pages", "In all.", pool.size)
        yield GaugeMetricFamily("zoo_cache_pages_used", "By requests.", pool.size - pool.free)
        yield CounterMetricFamily("zoo_preemptions", "For want of pages.", scheduler.preemptions)
        yield CounterMetricFamily(
            "zoo_graphs_recorded", "Of decode steps.", self._graph_runner.captured
        )
        yield CounterMetricFamily(
            "zoo_graph_replays", "Of decode steps.", self._graph_runner.replayed
        )

    def ended(self, request: Request) -> None:
        outcome = "error" if request.error else request.finish_reason or "cancelled"
        self._requests.labels(outcome).inc()
        for kind, count in (
            ("prompt", request.prompt_length),
            ("cached_prompt", request.reused),
            ("completion", len(request.new_tokens)),
            ("drafted", request.drafted),
            ("accepted", request.accepted),
        ):
            self._tokens.labels(kind).inc(count)
