"""Results as a person reads them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from rich.filesize import decimal as size
from rich.text import Text

from zoo_core.cli.terminal import say, table, warn

if TYPE_CHECKING:
    from pathlib import Path

    from zoo_core.profiling.compiling import Compiled
    from zoo_core.profiling.describing import Description
    from zoo_core.runtime.engine.model import Completion
    from zoo_core.validation.report import Check, Report

CHECK_HEADINGS = ["layer", "stage", "measure", "worst", "limit", ""]
_PLATFORMS = {
    "emu": "emu (PyPTO's graph, emulated on the CPU; no Ascend card was used)",
    "sim": "sim (PyPTO's interpreter on the CPU; no Ascend card was used)",
}


def _build(built: Report | Description) -> str:
    ranks = f"{built.tensor_parallel_size} ranks" * (built.tensor_parallel_size > 1)
    return ", ".join(filter(None, [built.dtype, built.quantization, ranks]))


def facts(report: Report) -> list[tuple[str, str]]:
    inputs, synthetic = report.inputs, report.weights == "synthetic"
    lengths = ", ".join(map(str, inputs.prompt_lengths))
    return [
        ("model", f"{report.model} ({report.plugin}), {_build(report)}"),
        ("platform", _PLATFORMS.get(report.platform, report.platform)),
        (
            "weights",
            f"synthetic (seed {inputs.seed}), not trained" if synthetic else report.weights,
        ),
        *(("reduced", f"{r.key}: {r.used}, in place of {r.published}") for r in report.reductions),
        (
            "input",
            f"{inputs.kind}; prompts of {lengths} tokens, "
            f"then {inputs.decode_steps} cached decode steps",
        ),
        (
            "reference",
            f"replayed from {report.golden_data}"
            if report.golden_data
            else f"transformers {report.versions['transformers']}, float32"
            + ", with the same INT8 rounding" * bool(report.quantization),
        ),
    ]


def verdict(report: Report) -> str:
    if failure := report.first_failure:
        return f"FAIL: {_failure(failure)}"
    judged = sum(check.limit is not None for check in report.checks)
    caveats = ["synthetic weights"] * (report.weights == "synthetic")
    caveats += ["a reduced model"] * bool(report.reductions)
    scope = f" for {report.only} alone" if report.only else ""
    suffix = f", with {' and '.join(caveats)}" if caveats else ""
    return f"PASS{scope}: {judged} checks within their limits on {report.platform}{suffix}"


def report(report: Report) -> None:
    table(["", ""], facts(report))
    say()
    table(CHECK_HEADINGS, map(check_row, report.checks))
    say()
    if any(check.limit is None for check in report.checks):
        say("The logit figures were not judged: their limits are for a whole, trained BF16 model.")
    failure = report.first_failure
    if failure and failure.kernels:
        table(["kernels of the first wrong stage", "source"], failure.kernels.items())
        say()
    say(verdict(report), "bold red" if failure else "bold green")
    if report.replay:
        say(f"Replay it with: {report.replay}")


def check_row(check: Check) -> list[str | Text]:
    if not check.passed:
        mark = Text("FAIL", "bold red")
    else:
        mark = Text("not judged", "dim") if check.limit is None else Text("ok", "green")
    layer = "" if check.layer is None else str(check.layer)
    limit = "" if check.limit is None else f"{check.limit:g}"
    return [layer, check.stage, check.metric, f"{check.error:.2e}", limit, mark]


def _failure(check: Check) -> str:
    text = f"first wrong at {'' if check.layer is None else f'layer {check.layer}, '}"
    text += f"stage {check.stage}"
    if check.position is not None:
        text += f", token {check.position} of sequence {check.sequence}"
    if check.detail:
        return f"{text}: {check.detail}"
    limit = "" if check.limit is None else f", limit {check.limit:g}"
    return f"{text}: {check.metric} reaches {check.error:.3g}{limit}"


def end_of_completion(completion: Completion) -> None:
    say()
    if completion.drafted:
        rate = completion.accepted / completion.drafted
        warn(f"MTP: {completion.accepted} of {completion.drafted} drafts accepted ({rate:.0%})")
    if completion.finish_reason == "length":
        warn(f"Cut off after {len(completion.token_ids)} tokens, by --max-tokens or the context.")


def plugins(rows: list[dict[str, Any]]) -> None:
    def cells(row: dict[str, Any]) -> list[str]:
        offer = row["reason"] or ", ".join(row["models"])
        return [row["name"], row["version"], row["status"], ", ".join(row["model_types"]), offer]

    if rows:
        table(["plugin", "version", "status", "model_type", "models, or why not"], map(cells, rows))
    else:
        say("No plugin is installed. `zoo new-plugin NAME` starts one.")


def description(model: Description) -> None:
    each = ", each rank" * (model.tensor_parallel_size > 1)
    state = model.cache_bytes_per_sequence
    facts = {
        "model": model.name,
        "plugin": model.plugin,
        "model_type": model.model_type,
        "weights on the hub": model.repository,
        "parameters": f"{model.parameters:,}",
        "built for": _build(model),
        f"weights{each}": size(model.weight_bytes),
        f"cache a token{each}": size(model.cache_bytes_per_token),
        f"state a sequence{each}": state and size(state),
        "64 GB cards needed": model.cards or "no split fits",
        "layers": ", ".join(f"{count} {kind}" for kind, count in model.layers.items()),
        "hidden size": f"{model.hidden_size:,}",
        "vocabulary": f"{model.vocabulary:,}",
        "context limit": f"{model.context_limit:,}",
        "kernels": ", ".join(model.kernels),
    }
    table(["", ""], ((name, str(value)) for name, value in facts.items() if value))


def compiled(kernels: list[Compiled], dumped_to: Path | None) -> None:
    rows = ([kernel.name, kernel.stage, f"{kernel.seconds:.1f} s"] for kernel in kernels)
    table(["kernel", "tiled for", "compile time"], rows)
    say()
    say(f"All {len(kernels)} went through every PyPTO pass. Nothing was run.", "bold green")
    if dumped_to:
        say(f"Each pass's graphs are in {dumped_to}")
