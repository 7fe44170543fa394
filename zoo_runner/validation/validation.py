"""The runs that make up one validation: of the model itself, and of its thin twin."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from zoo_ascend.graph.recording import trace
from zoo_ascend.graph.rules import enforce_rules
from zoo_ascend.platforms import Emu, Platform
from zoo_core.errors import KernelError, ZooError
from zoo_core.host import progress
from zoo_core.plugin.config import flattened
from zoo_core.reference import Reference
from zoo_runner.engine.parallel import new_network
from zoo_runner.execution.network import Network
from zoo_runner.execution.source import Source
from zoo_runner.validation.cases import setup, shape_sweep, twin
from zoo_runner.validation.cases.case import Case, Target
from zoo_runner.validation.cases.plan import LOGIC, PRECISION, TWINS, W8A8, Plan
from zoo_runner.validation.cases.settings import Settings
from zoo_runner.validation.cases.shape_sweep import Shape, ShapeSweep
from zoo_runner.validation.coverage.goals import Goal
from zoo_runner.validation.coverage.tracker import Tracker
from zoo_runner.validation.coverage.watched import WatchedEmu
from zoo_runner.validation.diagnosis.dump import write_dump
from zoo_runner.validation.diagnosis.inspection import Inspector
from zoo_runner.validation.expected import goldens
from zoo_runner.validation.judging.accumulation import require_wide_accumulation
from zoo_runner.validation.judging.comparison import Comparison
from zoo_runner.validation.judging.fused import fused_checks
from zoo_runner.validation.races import RaceOutcome, checking_races
from zoo_runner.validation.report import Check, Coverage, Twin, WrongOp, reductions_of


class Validation:
    """Later runs are skipped once a stage is known to be wrong."""

    def __init__(self, source: Source, platform: Platform, settings: Settings) -> None:
        self._source, self._settings, self._tracker = source, settings, Tracker()
        self._watching = isinstance(platform, Emu)
        platform = WatchedEmu(self._tracker) if self._watching else platform
        self.model = new_network(source.plugin, source.config, settings.build, platform)
        self.network, self.layers = setup.reduced_network(source, self.model, settings)
        self.checks: list[Check] = []
        self.twins: list[Twin] = []
        self.warnings: list[str] = []
        self.wrong_op: WrongOp | None = None
        self.trained = self.reference_cached = False
        self.races = RaceOutcome.not_checked("only a run with no sizes and no --only checks them")
        self._longest = 0
        self._twin_networks = self._plan_twins()
        short = self._twin_networks and source.weights is None
        usual = setup.short_shape(source) if short else setup.USUAL_SHAPE
        self.shape = settings.batch_shape(usual, self.network.config.context_limit)

    def _plan_twins(self) -> list[tuple[Plan, Network]]:
        settings, build = self._settings, self._settings.build
        plans = [plan for name, plan in TWINS.items() if name == settings.twin]
        if settings.is_default and self.model.platform.name != "sim":  # sim is for small shapes
            plans = [LOGIC, W8A8, PRECISION] if build.quantization else [LOGIC]
            plans += [PRECISION] if build.dtype != "float32" and not build.quantization else []
        with self._unless_the_twin_is_refused():
            return [(plan, setup.twin_network(self._source, self.model, plan)) for plan in plans]
        return []

    @contextmanager
    def _unless_the_twin_is_refused(self) -> Iterator[None]:
        """A plugin or transformers may not take thin sizes. That is no fault in the model."""
        try:
            yield
        except ZooError as error:
            if self._settings.twin:
                raise
            self.warnings.append(
                f"The thin twin could not run, so long inputs are untested: {error}"
            )

    def run(self) -> None:
        if not self._settings.is_default:
            self._run_comparisons()
            return
        with checking_races(self._source, self._settings.build) as outcome:
            self._run_comparisons()
            failed = not all(check.passed for check in self.checks)
            self.races = RaceOutcome.not_checked("a comparison failed") if failed else outcome()
        self.checks += self.races.failures
        self.warnings += self.races.warnings

    def _run_comparisons(self) -> None:
        launches = self._sweep()
        if not self._settings.twin:
            self._run_model()
        if self._settings.is_default and not self._wrong_stage:
            self._enforce_rules(launches)
        for plan, network in self._twin_networks:
            if not self._wrong_stage:
                self._run_twin(plan, network)
        # A wrong stage says more than the wrong logits that follow from it.
        self.checks.sort(key=lambda check: not check.passed and check.stage.endswith("logits"))

    @property
    def _wrong_stage(self) -> Check | None:
        wrong = (c for c in self.checks if not c.passed and not c.stage.endswith("logits"))
        return next(wrong, None)

    def _sweep(self) -> list[shape_sweep.LayerLaunch]:
        """Every specialisation that the whole, published model can launch."""
        progress.status("Tracing the kernels")
        whole = twin.with_depth(flattened(self.model.spec.config), len(self.network.layers))
        same = whole == flattened(self.network.spec.config)
        same &= self.network.layers_by_kind().keys() == self.model.layers_by_kind().keys()
        published = ShapeSweep(self.network if same else self.model)
        find = published.trace_ahead if self._settings.is_default else published.launches
        launches = find(shape_sweep.SERVING)
        if published.problem:
            self.warnings.append(
                "The runner cannot run on shapes alone, so coverage may not know of every kernel: "
                f"{published.problem}"
            )
        for launch in launches:
            self._tracker.may_launch(launch.name, launch.call)
        return launches

    def _enforce_rules(self, launches: list[shape_sweep.LayerLaunch]) -> None:
        """For the specialisations that only a long context, or all the experts, would launch."""
        for launch in launches:
            graph = trace(launch.call)
            self._tracker.probe(graph)
            try:
                enforce_rules(graph)
                require_wide_accumulation(graph)
            except KernelError as error:
                self.checks.append(self._broken_rule(launch, error))
                return

    def _broken_rule(self, launch: shape_sweep.LayerLaunch, error: KernelError) -> Check:
        stages = (check.stage for check in self.checks if launch.name in check.kernels)
        return Check(
            layer=launch.layer,
            stage=next(stages, launch.name),
            metric="hardware rule",
            error=float("inf"),
            limit=0.0,
            rows=0,
            detail=str(error),
            kernels={launch.name: launch.call.signature.source},
        )

    def _run_model(self) -> None:
        settings, shape = self._settings, self.shape
        with setup.model_case(self._source, self.network, self.layers, shape, settings) as case:
            self.trained = case.trained
            shapes = [Shape(shape.batch, shape.prompt_len, shape.prompt_len)]
            shapes += [Shape(shape.batch, shape.prompt_len + 1)] if shape.decode_steps else []
            if not case.only:
                ShapeSweep(case.network).trace_ahead(shapes)
            with self._reference_of_the_model(case) as reference:
                self._compare(case, reference)

    @contextmanager
    def _reference_of_the_model(self, case: Case) -> Iterator[Reference]:
        if folder := self._settings.golden_data:
            replayed = goldens.load(folder, case, self.shape.decode_steps)
            self.warnings += goldens.warnings(folder, case)
            yield replayed
        elif folder := self._settings.save_data:
            reference = case.fresh_reference(whole=True)
            goldens.save(folder, case, self.shape.decode_steps, reference)
            yield reference
        else:
            with self._reference(case) as reference:
                yield reference

    @contextmanager
    def _reference(self, case: Case) -> Iterator[Reference]:
        with case.reference() as (reference, is_earlier):
            self.reference_cached |= is_earlier
            yield reference

    def _run_twin(self, plan: Plan, network: Network) -> None:
        assert plan.twin
        progress.status(f"Building a thin twin, for the {plan.twin} run")
        with ExitStack() as held:
            reference = None
            with self._unless_the_twin_is_refused():
                ShapeSweep(network).trace_ahead(shape_sweep.SERVING)
                case = held.enter_context(
                    setup.twin_case(self._source, network, plan, self._settings)
                )
                held.enter_context(twin.small_arithmetic())
                reference = held.enter_context(self._reference(case))
            if reference is None:
                return
            self._compare(case, reference)
            fusible = self._watching and network.build.tensor_parallel_size == 1
            if plan.checks_fusion and fusible and not (self._wrong_stage or case.only):
                progress.status("Checking the fused stages")
                self.checks += fused_checks(case)
        lengths = case.workload.lengths
        reductions = reductions_of(flattened(self.model.spec.config), network.spec.config)
        sizes = {"sequences": len(lengths), "longest": max(lengths), "tokens": sum(lengths)}
        self.twins.append(Twin(run=plan.twin, reductions=reductions, **sizes))

    def _compare(self, case: Case, reference: Reference) -> None:
        comparison = Comparison(case, reference, self._tracker)
        self.checks += comparison.run()
        self._longest = max(self._longest, *case.workload.lengths)
        if (failure := self._wrong_stage) and not case.network.platform.failure:
            progress.status("Looking for the wrong op")
            inspector = Inspector(case.network.platform)
            comparison.fails(Target(failure.layer, failure.stage), inspector)
            self._find_the_op(inspector, failure, case)

    def _find_the_op(self, inspector: Inspector, failure: Check, case: Case) -> None:
        choice = inspector.other_choice if failure.metric.startswith("choice") else None
        if finding := inspector.wrong or choice:
            self.wrong_op = finding.op
            if self._settings.dump:
                write_dump(self._settings.dump, finding, case.network)
        elif unchecked := ", ".join(sorted(inspector.without_naive)):
            self.warnings.append(
                f"No op was found wrong, but these have no naive version: {unchecked}."
            )
        else:
            self.warnings.append(
                "Each op agrees with its naive version, so look at the weights and tables that the "
                "ops are given, and at the order of the ops."
            )

    def coverage(self) -> Coverage | None:
        if not self._watching:
            return None
        limit = self.model.config.context_limit
        lowered = {r.key: r.used for one in self.twins for r in one.reductions}
        for key, value in twin.thresholds(self.model.spec.config).items():
            if value < limit:
                what = f"no sequence was longer than {key}, which is {value:,}"
                passed = self._longest > lowered.get(key, value)
                self._tracker.expect(Goal("", "config.json", "threshold", what), passed)
        return self._tracker.coverage(self._why_missed)

    def _why_missed(self, goal: Goal) -> str | None:
        if not any(one.run == LOGIC.twin for one in self.twins) or self._wrong_stage:
            return None
        if goal.kind == "value":
            return "no value does, from rows of any size and with large weights"
        if self._longest == self.model.config.context_limit:
            return f"no step does within the model's context limit of {self._longest:,} tokens"
        return f"the runner does not ask for it, at any length up to {twin.LONGEST_REACH:,} tokens"
