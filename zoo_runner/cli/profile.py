"""`zoo profile`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from zoo_core.errors import ZooError
from zoo_runner.cli import options, terminal


@options.with_model_options(without=["speculative"])
def profile(
    model: options.Model,
    stage: Annotated[Literal["decode", "prefill"], Option(help="The kind of step.")] = "decode",
    batch: Annotated[
        int | None,
        Option(
            min=1, help="Sequences in each data-parallel group.", show_default="16, 1 in prefill"
        ),
    ] = None,
    context: Annotated[
        int | None, Option(min=1, help="Tokens a sequence.", show_default="2048, 512 in prefill")
    ] = None,
    position: Annotated[
        int, Option(min=0, help="In prefill, the tokens before those, which are in the cache.")
    ] = 0,
    kernel: Annotated[
        str | None, Option(metavar="NAME", help="Only this kernel, as `zoo info` names it.")
    ] = None,
    by_op: Annotated[
        bool, Option("--by-op", help="Launch each op alone, in place of a stage's fused kernel.")
    ] = False,
    sweep: Annotated[
        bool, Option("--sweep", help="Time over the floor, on a grid of batches and contexts.")
    ] = False,
    cost_model: Annotated[
        bool, Option("--cost-model", help="Also run PyPTO's own cost model, which is slow.")
    ] = False,
    trace: options.Trace = None,
    plot: Annotated[
        Path | None, Option(metavar="FILE", help="Draw the swimlane or sweep: .png, .svg or .pdf.")
    ] = None,
    against: Annotated[
        Path | None, Option(metavar="FILE.json", help="Show the change from an earlier --json.")
    ] = None,
    *,
    model_options: options.ModelOptions,
    json: options.Json = False,
) -> None:
    """Simulate each kernel's time on a 910B. Needs no weights."""
    if against and (json or sweep):
        other = "--json" if json else "--sweep"
        raise ZooError(
            f"--against adds a column to a step's tables, so it does not go with {other}"
        )
    if position and stage == "decode":
        raise ZooError("--position is for --stage prefill. In decode, give --context")
    from zoo_ascend.platforms import Npu
    from zoo_runner.choice import choose
    from zoo_runner.cli import profile_tables
    from zoo_runner.execution.dry_run import dry_network
    from zoo_runner.profiling.baseline import read_baseline
    from zoo_runner.profiling.profiling import FORMAT_VERSION, Workload, profile_steps, sweep_of

    if plot:
        from zoo_runner.profiling import plots

        plots.check_destination(plot)
    source, build, target = choose(model, **model_options)
    network = dry_network(source, build, routed=True)
    limit = network.config.context_limit - position
    if position and (context or 1) > limit:
        most = network.config.context_limit
        raise ZooError(f"--position and --context must add up to at most the model's {most:,}")
    usual_batch, usual_context = (16, 2048) if stage == "decode" else (1, 512)
    sizes = batch or usual_batch, context or min(usual_context, limit)
    workload = Workload(
        source.name,
        stage,
        *sizes,
        build.dtype,
        model_options["quantization"],
        build.tensor_parallel_size,
        kernel,
        tuple(model_options["override"] or ()),
        by_op,
        build.data_parallel_size,
        position,
    )
    baseline = read_baseline(against, workload) if against else None
    with terminal.showing_progress():
        results = profile_steps(
            network,
            sweep_of(workload, batch, context, limit) if sweep else [workload],
            second_opinion=cost_model,
            trace_to=trace,
            card=target if isinstance(target, Npu) else None,
        )
    if json:
        points = [result.to_json() for result in results]
        grid = {"format_version": FORMAT_VERSION, "simulated": True, "points": points}
        terminal.print_json(grid if sweep else points[0])
    elif sweep:
        profile_tables.show_sweep(results)
    else:
        profile_tables.show_step(results[0], baseline)
    if plot and sweep:
        plots.plot_sweep(results, plot)
    elif plot:
        plots.plot_swimlane(results[0], plot)
