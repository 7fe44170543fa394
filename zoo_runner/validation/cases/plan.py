"""The kinds of run that a validation makes. A plan says all that sets one kind apart."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from zoo_core.plugin.step import PAGE_SIZE
from zoo_core.reference.conditions import Place
from zoo_runner.validation.cases import stress
from zoo_runner.validation.cases.edges import SHORTEST_REACH, edge_workload, long_workload
from zoo_runner.validation.cases.workload import Workload
from zoo_runner.validation.judging.metrics import LOGIC_LIMIT
from zoo_runner.validation.report import TwinRun


@dataclass(frozen=True, kw_only=True)
class Plan:
    twin: TwinRun | None = None
    build: Mapping[str, Any] = field(default_factory=dict)
    """The fields of `Build` that it sets, whatever the user chose."""
    least_layers: int = 1
    every_layer_kind: bool = False
    """Whether transformers is asked which layers differ, in case the plugin is wrong about that."""
    distinct_sizes: bool = False
    """Whether no size is to equal another, or a product of two, by a coincidence."""
    small_blocks: bool = False
    """Whether projections are tiled so that even a thin one has several blocks."""
    stress_weights: bool = False
    workload: Callable[[int, int, int, Collection[int]], Workload] = edge_workload
    """From a twin's context, its vocabulary and the seed."""
    context: int | None = None
    """A twin's longest sequence. By default it is as long as the kernels need."""
    feed: Callable[[Workload, Place, Tensor], Tensor] | None = None
    limit: float | None = None
    """On every row's error. By default it depends on the dtype."""
    median_limit: float | None = None
    checks_fusion: bool = False


MODEL = Plan()
LOGIC = Plan(
    twin="logic",
    build={"dtype": "float32", "quantization": None},
    least_layers=2,  # a second layer shows what goes wrong only after the first
    every_layer_kind=True,
    distinct_sizes=True,
    small_blocks=True,
    stress_weights=True,
    feed=stress.vary_input_scale,
    limit=LOGIC_LIMIT,
    checks_fusion=True,
)
W8A8 = Plan(
    twin="w8a8",
    build={"dtype": "float32"},
    small_blocks=True,
    context=3 * PAGE_SIZE,
    feed=stress.zero_some_rows,
    median_limit=LOGIC_LIMIT,  # in FP32 few codes flip, so most rows are as exact as in float
)
PRECISION = Plan(twin="precision", workload=long_workload, context=SHORTEST_REACH + PAGE_SIZE // 2)
ENGINE = replace(LOGIC, twin="engine", stress_weights=False, feed=None)
TWINS = {plan.twin: plan for plan in (LOGIC, W8A8, PRECISION, ENGINE)}
