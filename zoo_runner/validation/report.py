"""A validation's result."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

from zoo_ascend.races.findings import Race

FORMAT_VERSION = 1

TwinRun = Literal["logic", "precision", "w8a8", "engine"]


@dataclass(frozen=True)
class WrongOp:
    """The first op of a wrong stage that differs from its naive version, or that faults."""

    kernel: str
    source: str
    output: str | None = None
    rows: list[int] | None = None
    columns: list[int] | None = None
    """The first and the last that are wrong, with the output seen as a matrix."""

    @property
    def where(self) -> str:
        if not (self.rows and self.columns):
            return "it faults"
        rows, columns = (f"{first} to {last}" for first, last in (self.rows, self.columns))
        return f"{self.output} is wrong in rows {rows}, columns {columns}"


@dataclass(frozen=True, kw_only=True)
class Check:
    """One measure of one stage, over all the tokens."""

    layer: int | None
    """Counted from 0. None before the first layer and after the last."""
    stage: str
    metric: str
    error: float
    """The worst over the rows; infinite if a value was not finite."""
    limit: float | None
    """None if the figure is shown but not judged."""
    rows: int
    sequence: int | None = None
    position: int | None = None
    """The first token past the limit or, if there is none, the worst."""
    detail: str | None = None
    kernels: dict[str, str] = field(default_factory=dict)
    """Those that the stage launched, each with its file and line."""
    token_error: float | None = None
    """The error of that token."""
    failed_rows: int = 0
    noise: float | None = None
    """transformers' own worst error. It is measured only for an error above the fixed limit."""
    looks_like: Literal["rounding", "logic"] | None = None
    """For a failure, what its size beside the noise suggests."""
    twin: TwinRun | None = None
    """The run of the thin twin that made this check, or None for the model itself."""
    launch: str | None = None
    """For a check of one launch at the model's real sizes, its kernel, options and tiling."""
    _row_errors: Sequence[float] = field(default=(), repr=False, compare=False)
    _lengths: Sequence[int] = field(default=(), repr=False, compare=False)

    @property
    def passed(self) -> bool:
        within = self.limit is None or self.error <= self.limit
        return self.rows > 0 and math.isfinite(self.error) and within

    @property
    def limit_was_raised(self) -> bool:
        """Whether it passed only because the limit allows for transformers' own error."""
        return self.passed and self.noise is not None

    def to_json(self) -> dict[str, Any]:
        fields = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        infinite = (n for n, v in fields.items() if isinstance(v, float) and not math.isfinite(v))
        return {**fields, **dict.fromkeys(infinite), "passed": self.passed}


@dataclass(frozen=True, kw_only=True)
class Reduction:
    """One way in which what ran is not the whole, published model."""

    key: str
    published: Any
    used: Any


def reductions_of(
    published: Mapping[str, Any], used: Mapping[str, Any], sizes_only: bool = True
) -> list[Reduction]:
    return [
        Reduction(key=key, published=value, used=used[key])
        for key, value in published.items()
        if used.get(key, value) != value and (type(used[key]) is int or not sizes_only)
    ]


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """What the model itself was fed."""

    kind: Literal["text", "random ids"]
    prompt_lengths: list[int]
    decode_steps: int
    seed: int


@dataclass(frozen=True, kw_only=True)
class Twin:
    """One run of the model's thin twin."""

    run: TwinRun
    reductions: list[Reduction]
    sequences: int
    longest: int
    tokens: int


@dataclass(frozen=True, kw_only=True)
class EngineRun:
    """What the engine did while it generated from the twin."""

    steps: int
    replayed_steps: int
    preemptions: int
    cached_tokens: int
    """Prompt tokens that came from the prefix cache."""
    accepted_drafts: int
    rejected_drafts: int


@dataclass(frozen=True, kw_only=True)
class Uncovered:
    """Something that a kernel can do, and did not do in this validation."""

    kernel: str
    source: str
    what: str
    why: str | None = None
    """Why even the default run does not reach it."""


@dataclass(frozen=True, kw_only=True)
class Coverage:
    """How much of what the kernels can do was exercised."""

    covered: int
    total: int
    uncovered: list[Uncovered]


@dataclass(frozen=True, kw_only=True)
class RaceScope:
    """What the race check covered. It claims nothing of other shapes."""

    steps: list[str] = field(default_factory=list)
    launches: list[str] = field(default_factory=list)
    """The names of the launches that a card would make in those steps."""
    count: int = 0
    """How many launches that is, over the steps and the kinds of layer."""
    not_checked: str | None = None
    """Why races were not checked, if they were not."""


@dataclass(frozen=True, kw_only=True)
class Report:
    """What `zoo_core.validate` returns."""

    model: str
    plugin: str
    platform: str
    dtype: str
    quantization: str | None = None
    tensor_parallel_size: int = 1
    weights: str
    """"synthetic", or where the checkpoint is."""
    reductions: list[Reduction]
    inputs: Inputs
    versions: dict[str, str]
    checks: list[Check]
    only: str | None = None
    """The one stage that was checked, if the rest were skipped."""
    golden_data: str | None = None
    """Where the reference's outputs were replayed from, if transformers did not run."""
    replay: str | None = None
    """After a failure, the command that runs just that stage again."""
    overrides: list[str] = field(default_factory=list)
    """Each `--override`, as it was typed."""
    wrong_op: WrongOp | None = None
    """After a failure, the op that caused it, if one op did."""
    twins: list[Twin] = field(default_factory=list)
    coverage: Coverage | None = None
    """None on a platform other than `emu`, where ops cannot be watched."""
    warnings: list[str] = field(default_factory=list)
    """Reasons to trust the verdict less."""
    engine: EngineRun | None = None
    int8_share: float | None = None
    """In W8A8, the share of the layers' matrix weights that run in INT8."""
    reference_cached: bool = False
    """Whether any of the reference's outputs were kept from an earlier run."""
    races: list[Race] | None = None
    """None if races were not checked."""
    race_scope: RaceScope = field(default_factory=RaceScope)

    @property
    def first_failure(self) -> Check | None:
        return next((check for check in self.checks if not check.passed), None)

    @property
    def verdict(self) -> Literal["pass", "fail"]:
        judged = any(check.limit is not None for check in self.checks)
        return "pass" if judged and self.first_failure is None else "fail"

    def to_json(self) -> dict[str, Any]:
        failure = self.first_failure
        return {
            "format_version": FORMAT_VERSION,
            "verdict": self.verdict,
            **asdict(replace(self, checks=[])),
            "checks": [check.to_json() for check in self.checks],
            "first_failure": failure.to_json() if failure else None,
        }
