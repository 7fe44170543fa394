"""A validation's report, as a person reads it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rich.text import Text

from zoo_runner.cli.render import built_for
from zoo_runner.cli.terminal import say, short_source, table

if TYPE_CHECKING:
    from zoo_runner.validation.report import (
        Check,
        Coverage,
        RaceScope,
        Report,
        Uncovered,
        WrongOp,
    )

CHECK_HEADINGS = ["run", "layer", "stage", "measure", "worst", "limit", "noise", ""]
UNCOVERED_HEADINGS = ["not covered", "source", ""]
_PLATFORMS = {
    "npu-stand-in": "npu-stand-in (zoo's npu code, with launches emulated on the CPU; "
    "no Ascend card was used)",
    "emu": "emu (PyPTO's graph, emulated on the CPU; no Ascend card was used)",
    "sim": "sim (PyPTO's interpreter on the CPU; no Ascend card was used)",
}
_UNCOVERED_SHOWN = 10


def show(report: Report) -> None:
    table(["", ""], facts(report))
    say()
    rows = [check_row(check) for check in report.checks if not (_run_of(check) and check.passed)]
    for run in dict.fromkeys(filter(None, map(_run_of, report.checks))):
        own = [check for check in report.checks if _run_of(check) == run]
        if all(check.passed for check in own):
            _, *cells = check_row(max(own, key=lambda check: check.error / (check.limit or 1)))
            rows.append([f"{run}, nearest of {len(own)}", *cells])
    shown = [i for i, heading in enumerate(CHECK_HEADINGS) if any(row[i] for row in rows)]
    table([CHECK_HEADINGS[i] for i in shown], ([row[i] for i in shown] for row in rows))
    say()
    if any(check.limit is None for check in report.checks):
        say("The logit figures were not judged: their limits are for a whole, trained BF16 model.")
    if any(check.noise is not None for check in report.checks):
        say("Noise is transformers' own error on the same input, which a limit then allows for.")
    failure = report.first_failure
    if failure and failure.kernels:
        table(["kernels of the first wrong stage", "source"], failure.kernels.items())
        say()
    if report.coverage and not failure:  # a failure stops the run before it has covered much
        _show_coverage(report.coverage)
    for warning in report.warnings:
        say(warning, "yellow")
    say(verdict(report), "bold red" if failure else "bold green")
    if report.wrong_op:
        say(wrong_op(report.wrong_op))
    if report.replay:
        say(f"Replay it with: {report.replay}")


def facts(report: Report) -> list[tuple[str, str]]:
    inputs, synthetic = report.inputs, report.weights == "synthetic"
    weights = f"synthetic (seed {inputs.seed}), not trained" if synthetic else report.weights
    rows = [
        ("model", f"{report.model} ({report.plugin}), {built_for(report)}"),
        ("platform", _PLATFORMS.get(report.platform, report.platform)),
        *(("override", text) for text in report.overrides),
    ]
    if inputs.prompt_lengths:
        prompts = f"prompts of {', '.join(map(str, inputs.prompt_lengths))} tokens"
        steps = f"{inputs.decode_steps} cached decode step{'' if inputs.decode_steps == 1 else 's'}"
        rows += [
            ("weights", weights),
            *(
                ("reduced", f"{r.key}: {r.used}, in place of {r.published}")
                for r in report.reductions
            ),
            ("input", f"{inputs.kind}; {prompts}, then {steps}"),
        ]
    for twin in report.twins:
        dtype = report.dtype if twin.run == "precision" else "float32"
        sizes = f"{twin.sequences} sequences of up to {twin.longest:,} tokens"
        rows.append((f"{twin.run} twin", f"thin synthetic matrices in {dtype}; {sizes}"))
    if run := report.engine:
        counts = f"{run.steps} steps, {run.replayed_steps} replayed; {run.preemptions} preempted; "
        counts += f"{run.cached_tokens} tokens from the prefix cache"
        if drafts := run.accepted_drafts + run.rejected_drafts:
            counts += f"; {run.accepted_drafts} of {drafts} drafts accepted"
        rows.append(("engine", f"the twin in float32; {counts}"))
    reference = f"transformers {report.versions['transformers']}, float32"
    if report.golden_data:
        reference = f"replayed from {report.golden_data}"
    elif report.quantization:
        reference += ", with the same INT8 rounding"
    return [*rows, ("reference", reference)]


def verdict(report: Report) -> str:
    if failure := report.first_failure:
        return f"FAIL: {_failure(failure)}"
    judged = sum(check.limit is not None for check in report.checks)
    caveats: dict[str, object] = {
        "synthetic weights": report.weights == "synthetic",
        "a reduced model": report.reductions,
        "incomplete coverage": report.coverage and report.coverage.uncovered,
        "no run of the engine": not (report.engine or report.only),
    }
    scope = f" for {report.only} alone" if report.only else ""
    if not report.inputs.prompt_lengths:
        scope, caveats = f"{scope} on the thin twin", {}
    if raised := [check for check in report.checks if check.limit_was_raised]:
        count = "a limit" if len(raised) == 1 else f"{len(raised)} limits"
        highest = max(check.limit or 0 for check in raised)
        caveats[f"{count} raised for noise (up to {highest:.2g})"] = True
    if (share := report.int8_share) is not None:
        caveats[f"{share:.0%} of the layers' weights in INT8"] = True
    caveats["a stage that showed nothing"] = any(c.detail for c in report.checks)
    caveats["reference outputs from an earlier run"] = report.reference_cached or report.golden_data
    counted = "1 check within its limit" if judged == 1 else f"{judged} checks within their limits"
    text = f"PASS{scope}: {counted} on {report.platform}"
    *others, last = [name for name, applies in caveats.items() if applies] or [""]
    listed = f"{', '.join(others)} and {last}" if others else last
    return f"{text}{f', with {listed}' if listed else ''}. {_races(report.race_scope)}"


def _races(scope: RaceScope) -> str:
    if scope.not_checked:
        return f"Races were not checked: {scope.not_checked.removesuffix('.')}."
    launches = f"{scope.count} launches ({', '.join(scope.launches)})"
    return f"No race was found in the {launches} of {', and of '.join(scope.steps)}."


def wrong_op(op: WrongOp) -> str:
    return f"The first wrong op is {op.kernel} ({short_source(op.source)}): {op.where}."


def _failure(check: Check) -> str:
    place = "" if check.layer is None else f"layer {check.layer}, "
    text = f"first wrong at {place}stage {check.stage}"
    if check.position is not None:
        text += f", token {check.position} of sequence {check.sequence}"
    if check.twin:
        text += f", in the {_run_of(check)}"
    if check.detail:
        return f"{text}: {check.detail}"
    limit = "" if check.limit is None else f", limit {check.limit:.3g}"
    if "," in check.metric:  # a mean or a percentile, which no one token has
        text += f": {check.metric} is {check.error:.3g}{limit}."
    else:
        text += f": {check.metric} is {check.token_error:.3g} there{limit}."
        text += f" {check.failed_rows:,} of {check.rows:,} tokens failed,"
        text += f" the worst with {check.error:.3g}."
    if check.looks_like and check.noise is None:
        text += f" This looks like {check.looks_like}."
    elif check.looks_like:
        text += (
            f" transformers' own error is {check.noise:.3g}, so this looks like {check.looks_like}."
        )
    return text


def check_row(check: Check) -> list[str | Text]:
    if not check.passed:
        mark = Text("FAIL", "bold red")
    else:
        mark = Text("not judged", "dim") if check.limit is None else Text("ok", "green")
    return [
        _run_of(check),
        "" if check.layer is None else str(check.layer),
        check.stage,
        check.launch or check.metric,
        f"{check.error:.2e}",
        "" if check.limit is None else f"{check.limit:.3g}",
        "" if check.noise is None else f"{check.noise:.2e}",
        mark,
    ]


def _run_of(check: Check) -> str:
    """Empty for the model's own run."""
    if check.twin:
        return "engine" if check.twin == "engine" else f"{check.twin} twin"
    return "real sizes" if check.launch else ""


def coverage_summary(coverage: Coverage) -> str:
    cases = "launches, branches, loop counts, tile edges, clamps and masks"
    return f"Coverage: {coverage.covered} of {coverage.total} {cases} were exercised."


def uncovered_row(missed: Uncovered) -> list[str]:
    what = f"{missed.what}: {missed.why}" if missed.why else missed.what
    return [missed.kernel, missed.source, what]


def _show_coverage(coverage: Coverage) -> None:
    say(coverage_summary(coverage), "yellow" if coverage.uncovered else "")
    if coverage.uncovered:
        table(UNCOVERED_HEADINGS, map(uncovered_row, coverage.uncovered[:_UNCOVERED_SHOWN]))
    if (more := len(coverage.uncovered) - _UNCOVERED_SHOWN) > 0:
        say(f"--json and --report list {more} more.")
    say()
