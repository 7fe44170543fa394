"""The runs that make up one validation: of the model itself, and of its thin twin."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace

import torch

from zoo_ascend.graph.recording import trace, trace_ahead
from zoo_ascend.graph.rules import enforce_rules
from zoo_ascend.platforms import Emu, Platform
from zoo_core.errors import KernelError, ZooError
from zoo_core.host import progress
from zoo_core.plugin.config import flattened
from zoo_core.reference import Reference
from zoo_runner.checkpoint.reader import ShapesOnly
from zoo_runner.engine.parallel import new_network
from zoo_runner.execution.kernels import overrides_of
from zoo_runner.execution.network import Network
from zoo_runner.execution.source import Source
from zoo_runner.validation.cases import setup, shape_sweep, twin
from zoo_runner.validation.cases.case import Case, Target, first_like
from zoo_runner.validation.cases.plan import ENGINE, LOGIC, PRECISION, TWINS, W8A8, Plan
from zoo_runner.validation.cases.settings import Settings
from zoo_runner.validation.cases.shape_sweep import LayerLaunch, Shape, ShapeSweep
from zoo_runner.validation.cases.workload import prefill_then_decode
from zoo_runner.validation.coverage.goals import variant_of
from zoo_runner.validation.coverage.summary import Summary
from zoo_runner.validation.coverage.tracker import Tracker
from zoo_runner.validation.coverage.watched import WatchedEmu
from zoo_runner.validation.diagnosis.cause import find_cause
from zoo_runner.validation.diagnosis.dump import write_dump
from zoo_runner.validation.diagnosis.inspection import Finding
from zoo_runner.validation.expected import goldens
from zoo_runner.validation.expected.architecture import architecture_of
from zoo_runner.validation.judging.accumulation import require_wide_accumulation
from zoo_runner.validation.judging.comparison import Comparison
from zoo_runner.validation.judging.fused import fused_checks
from zoo_runner.validation.judging.generation import Generation
from zoo_runner.validation.judging.metrics import ADDS_NOTHING
from zoo_runner.validation.judging.real_sizes import RealSizes, WrongLaunch
from zoo_runner.validation.judging.tables import table_checks
from zoo_runner.validation.races import RaceOutcome, checking_races
from zoo_runner.validation.report import Check, Coverage, EngineRun, Twin, WrongOp, reductions_of


class Validation:
    """Later runs are skipped once a stage is known to be wrong."""

    def __init__(self, source: Source, platform: Platform, settings: Settings) -> None:
        self._source, self._settings, self._tracker = source, settings, Tracker()
        self._watching = isinstance(platform, Emu)
        self._platform = platform
        platform = WatchedEmu(self._tracker) if self._watching else platform
        self.model = new_network(source.plugin, source.config, settings.build, platform)
        self.network, self.layers = setup.reduced_network(source, self.model, settings)
        self.checks: list[Check] = []
        self.twins: list[Twin] = []
        self.warnings: list[str] = []
        self.wrong_op: WrongOp | None = None
        self.trained = self.reference_cached = False
        self.races = RaceOutcome.not_checked("only a run with no sizes and no --only checks them")
        self.engine: EngineRun | None = None
        self._longest = 0
        self._only: Target | None = None
        self._twin_networks = self._plan_twins()
        short = settings.is_default and self._twin_networks and source.weights is None
        usual = setup.short_shape(source) if short else setup.USUAL_SHAPE
        self.shape = settings.batch_shape(usual, self.network.config.context_limit)

    @property
    def _is_thorough(self) -> bool:
        return self._settings.is_default and self._platform.name != "sim"  # sim is for small shapes

    @property
    def _tries_an_override(self) -> bool:
        """`--only` then keeps a kernel's author from waiting, but must not pass a wrong kernel."""
        is_narrowed = self._settings.only is not None and not self._settings.twin
        return (
            is_narrowed and bool(overrides_of(self._source.plugin)) and self._platform.name != "sim"
        )

    def _plan_twins(self) -> list[tuple[Plan, Network]]:
        settings, build = self._settings, self._settings.build
        plans = [plan for name, plan in TWINS.items() if name == settings.twin]
        if self._tries_an_override:
            plans = [LOGIC]
        elif self._is_thorough:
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
        published, real = self._published_network(), None
        if self._is_thorough or self._tries_an_override:
            real = RealSizes(self._source, published, self._settings.seed)
        launches = [] if self._settings.twin else self._sweep(published, real)
        if not self._settings.twin:
            self._run_model()
        if self._settings.is_default and not self._wrong_stage:
            self._enforce_rules(launches)
        for plan, network in self._twin_networks:
            if plan is not ENGINE and not self._wrong_stage:
                self._run_twin(plan, network)
        if real and not self._wrong_stage:
            self._run_real_sizes(real, self._only)
        for plan, network in self._twin_networks:
            if (plan is ENGINE or (plan is LOGIC and self._is_thorough)) and not self._wrong_stage:
                self._run_engine(network)
        if real and real.dry_model and self._is_thorough and not self._wrong_stage:
            rotaries = architecture_of(self.model.spec.config).rotaries
            self.checks += table_checks(real.dry_model, rotaries)
        # A wrong stage says more than the wrong logits that follow from it.
        self.checks.sort(key=lambda check: not check.passed and check.stage.endswith("logits"))

    @property
    def _wrong_stage(self) -> Check | None:
        return _wrong_stage(self.checks)

    def _published_network(self) -> Network:
        """One that launches all that the whole model does: the reduced one, if it will do."""
        whole = twin.with_depth(flattened(self.model.spec.config), len(self.network.layers))
        same = whole == flattened(self.network.spec.config)
        same &= self.network.layers_by_kind().keys() == self.model.layers_by_kind().keys()
        return self.network if same else self.model

    def _sweep(self, network: Network, real: RealSizes | None) -> list[LayerLaunch]:
        """Every specialisation that the whole, published model can launch."""
        progress.status("Tracing the kernels")
        published = ShapeSweep(network)
        launches = published.launches(shape_sweep.SERVING)
        if real and self._is_thorough:
            launches += (
                LayerLaunch(s.target.layer, *one) for s in real.steps for one in s.launches
            )
        if self._settings.is_default:
            trace_ahead(launch.call for launch in launches)
        if published.problem:
            self.warnings.append(
                "The runner cannot run on shapes alone, so coverage may not know of every kernel: "
                f"{published.problem}"
            )
        for launch in launches:
            self._tracker.may_launch(launch.name, launch.call)
        return launches

    def _enforce_rules(self, launches: list[LayerLaunch]) -> None:
        """For the specialisations that only a long context, or all the experts, would launch."""
        for graph, launch in {trace(one.call): one for one in reversed(launches)}.items():
            self._tracker.probe(graph)
            try:
                enforce_rules(graph)
                require_wide_accumulation(graph)
            except KernelError as error:
                self.checks.append(self._broken_rule(launch, error))
                return

    def _broken_rule(self, launch: LayerLaunch, error: KernelError) -> Check:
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
                self.checks += self._compare(case, reference)
                if not self._wrong_stage and case.network.spec.dtype != torch.float32:
                    self._recheck_in_fp32(case, reference)
        self._only = case.only

    def _recheck_in_fp32(self, case: Case, reference: Reference) -> None:
        """A limit that rose for BF16's noise could hide a bug, and FP32 has far less noise."""
        raised = (c for c in self.checks if c.limit_was_raised and not c.stage.endswith("logits"))
        if not (targets := list(dict.fromkeys(Target(c.layer, c.stage) for c in raised))):
            return
        progress.status("Checking the noisy stages in FP32")
        rounded = case.network
        rounded.close()
        try:
            build = replace(rounded.build, dtype="float32")
            network = new_network(rounded.plugin, rounded.spec.config, build, rounded.platform)
        except ZooError as error:  # an override may be written for BF16 alone
            self.warnings.append(f"The stages whose limits rose could not run in FP32: {error}")
            return
        with closing(network):
            exact = replace(
                case, network=network, checkpoint=network.open(case.folder, streaming=True)
            )
            checks = self._compare(exact, reference, targets)
        self.checks += [replace(check, metric=f"{check.metric} in FP32") for check in checks]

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
                settings = self._settings
                if self._only:  # the twin may have fewer layers
                    layer = first_like(network, self.network, self._only.layer)
                    settings = replace(settings, only=f"{layer}:{self._only.stage}")
                case = held.enter_context(setup.twin_case(self._source, network, plan, settings))
                held.enter_context(twin.small_arithmetic())
                reference = held.enter_context(self._reference(case))
            if reference is None:
                return
            self.checks += self._compare(case, reference)
            fusible = self._watching and network.build.tensor_parallel_size == 1
            if plan.checks_fusion and fusible and not (self._wrong_stage or case.only):
                progress.status("Checking the fused stages")
                self.checks += fused_checks(case)
        lengths = case.workload.lengths
        reductions = reductions_of(flattened(self.model.spec.config), network.spec.config)
        sizes = {"sequences": len(lengths), "longest": max(lengths), "tokens": sum(lengths)}
        self.twins.append(Twin(run=plan.twin, reductions=reductions, **sizes))

    def _run_engine(self, network: Network) -> None:
        progress.status("Generating from the twin")
        seed, layers = self._settings.seed, len(network.layers)
        with ExitStack() as held, self._unless_the_twin_is_refused():
            folder, key = held.enter_context(
                setup.weights_folder(self._source, network, ENGINE, seed)
            )
            held.enter_context(closing(network))
            held.enter_context(twin.small_arithmetic())
            generation = Generation.of(network, folder, self.model, seed)
            self.engine = generation.summary()
            if generation.failure:
                self.checks.append(generation.failure)
                return
            work = prefill_then_decode(generation.texts(), 0, seed)
            case = Case(
                ENGINE, network, layers, folder, ShapesOnly(network.layout), work, None, key
            )
            self.checks += generation.checks(held.enter_context(self._reference(case)))

    def _run_real_sizes(self, real: RealSizes, only: Target | None = None) -> None:
        planned = real.plan(self._tracker.has_launched, only)
        try:
            self.checks += (checks := list(real.checks(planned, self._platform)))
        except WrongLaunch as wrong:
            self.checks.append(wrong.check)
            self._name_the_op(wrong.finding, real.network)
            return
        compared = {check.launch for check in checks}
        ran = [(one, step) for steps in planned.values() for step in steps for one in step.launches]
        passed = set()
        for (name, call), step in ran:
            if (graph := trace(call)) in step.checked and name + variant_of(call) in compared:
                passed.add(graph)
                self._tracker.probe(graph).follow(call.tensors)
        for name, call in (one for step in real.steps for one in step.launches):
            if not only and trace(call) in passed:  # two names can stand for one graph
                self._tracker.launched(name, call)

    def _compare(
        self, case: Case, reference: Reference, targets: Sequence[Target] = ()
    ) -> list[Check]:
        comparison = Comparison(case, reference, self._tracker)
        checks = comparison.run(targets)
        self._longest = max(self._longest, *case.workload.lengths)
        if (failure := _wrong_stage(checks)) and not case.network.platform.failure:
            cause = find_cause(comparison, checks, failure)
            self._name_the_op(cause.finding, case.network)
            self.warnings += filter(None, [cause.advice])
            return cause.checks
        self.warnings += [
            f"Layer {check.layer}'s {check.stage} adds nothing, here and in the reference, so its "
            "check showed nothing."
            for check in checks
            if check.passed and check.detail == ADDS_NOTHING and check.metric == "relative L2"
        ]
        return checks

    def _name_the_op(self, finding: Finding | None, network: Network) -> None:
        self.wrong_op = finding.op if finding else None
        if finding and self._settings.dump:
            write_dump(self._settings.dump, finding, network)

    def coverage(self) -> Coverage | None:
        if not self._watching:
            return None
        is_complete = self._settings.is_default and bool(self.twins) and not self._wrong_stage
        summary = Summary(self.model, self.twins, self.engine, self._longest, is_complete)
        return summary.coverage(self._tracker)


def _wrong_stage(checks: list[Check]) -> Check | None:
    return next((c for c in checks if not c.passed and not c.stage.endswith("logits")), None)
