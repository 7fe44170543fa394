"""`zoo bench`."""

from dataclasses import asdict
from operator import itemgetter
from typing import Annotated, Any

from typer import Option

from zoo_core.errors import ZooError
from zoo_runner.cli import options, terminal

_SIZES = ("tensor_parallel_size", "data_parallel_size")
_FEWEST_CARDS = "with neither size, those that fit the fewest cards"
_REQUESTS_A_CLIENT = 3
_ACCEPTANCE_RATE = 0.85


@options.with_model_options(without=["platform", "device", "override", *_SIZES])
def bench(
    model: options.Model,
    concurrency: Annotated[int, Option(help="Clients, each with one request at a time.")] = 16,
    input_len: Annotated[int, Option(help="Tokens in each prompt.")] = 1024,
    output_len: Annotated[int, Option(help="Tokens in each answer.")] = 128,
    num_prompts: Annotated[
        int | None, Option(help="Requests in all.", show_default="3 for each client")
    ] = None,
    card_gb: options.CardGb = 64,
    cache_tokens: options.CacheTokens = None,
    acceptance_rate: Annotated[
        float | None,
        Option(help="With --speculative, the share of right drafts.", show_default="0.85"),
    ] = None,
    tensor_parallel_size: Annotated[
        int | None, Option(min=1, help=options.TENSOR_PARALLEL, show_default=_FEWEST_CARDS)
    ] = None,
    data_parallel_size: Annotated[
        int | None, Option(min=1, help=options.DATA_PARALLEL, show_default=_FEWEST_CARDS)
    ] = None,
    *,
    model_options: options.ModelOptions,
    enforce_eager: options.EnforceEager = False,
    json: options.Json = False,
) -> None:
    """Simulate a server under a load: its cards, flags and speed. Needs no weights."""
    if acceptance_rate is not None and not model_options["speculative"]:
        raise ZooError("--acceptance-rate goes with --speculative")
    if acceptance_rate is None and model_options["speculative"]:
        acceptance_rate = _ACCEPTANCE_RATE
    from zoo_ascend.calibration import OVER_SILICON
    from zoo_runner.bench.deployments import deployment, on_fewest_cards
    from zoo_runner.bench.load import Load
    from zoo_runner.bench.results import FORMAT_VERSION, simulate
    from zoo_runner.choice import choose
    from zoo_runner.engine.memory import check_cache_tokens
    from zoo_runner.profiling.layouts import Layouts

    check_cache_tokens(cache_tokens)
    requests = _REQUESTS_A_CLIENT * concurrency if num_prompts is None else num_prompts
    load = Load(concurrency, input_len, output_len, requests, acceptance_rate)
    given = zip(_SIZES, (tensor_parallel_size, data_parallel_size), strict=True)
    sizes = {name: size for name, size in given if size}
    with terminal.showing_progress():
        source, build, _ = choose(model, **model_options, **sizes)  # type: ignore[arg-type]
        layouts = Layouts(source, build, card_gb)
        load.require_context(layouts.room(build).context_limit)
        if sizes:
            deployments = [deployment(layouts, build, load, cache_tokens)]
        else:
            deployments = on_fewest_cards(layouts, load, cache_tokens)
        load.require_quick()
        others = {**model_options, "enforce_eager": enforce_eager}
        results = [
            asdict(simulate(source, one, load, replay=not enforce_eager))
            | {"serve_command": one.serve_command(model, others)}
            for one in deployments
        ]
    results.sort(key=itemgetter("output_throughput"), reverse=True)
    report = {
        "format_version": FORMAT_VERSION,
        "simulated": True,
        "model": source.name,
        **asdict(build),
        **asdict(load),
        "card_bytes": layouts.card_bytes,
        "simulated_over_silicon": OVER_SILICON,
        **results[0],
        "layouts": results,
    }
    if json:
        terminal.print_json(report)
    else:
        _show(report)


def _show(report: dict[str, Any]) -> None:
    built = ", ".join(filter(None, (report[k] for k in ("dtype", "quantization", "speculative"))))
    cards, (least, most) = report["cards"], report["simulated_over_silicon"]
    terminal.say(
        f"{report['model']}, {built}, on {cards} card{'s' * (cards > 1)} of "
        f"{report['card_bytes'] / 1e9:g} GB: {report['num_prompts']:,} requests, "
        f"{report['concurrency']:,} at once, of {report['input_len']:,} tokens in and "
        f"{report['output_len']:,} out"
    )
    if (rate := report["acceptance_rate"]) is not None:
        terminal.say(f"It assumes that {rate:.0%} of the drafts are right.")
    terminal.say()
    rows = {
        "tensor parallel size": "tensor_parallel_size",
        "data parallel size": "data_parallel_size",
        "time to the first token, median, ms": "median_ttft_ms",
        "time to the first token, 99th percentile, ms": "p99_ttft_ms",
        "time a token, median, ms": "median_tpot_ms",
        "time a token, 99th percentile, ms": "p99_tpot_ms",
        "output tokens a second": "output_throughput",
        "cache of a group, tokens": "cache_tokens",
        "preemptions": "preemptions",
    }
    terminal.table(
        [""] * (1 + len(report["layouts"])),
        ([title, *(_cell(one[key]) for one in report["layouts"])] for title, key in rows.items()),
    )
    terminal.say()
    terminal.say(
        "Simulated for a 910B, and not measured on hardware. On kernels with published times, "
        f"this measure gives {least:.2f} to {most:.2f} of the time on silicon."
    )
    terminal.say()
    terminal.say("The highest throughput:" if len(report["layouts"]) > 1 else "To serve it:")
    terminal.say(f"  {report['serve_command']}")


def _cell(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,}" if isinstance(value, int) else f"{value:,.1f}"
