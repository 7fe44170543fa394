"""`zoo tune`."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from zoo_core.errors import ZooError
from zoo_core.host.outputs import OutputFile
from zoo_runner.cli import options, terminal

if TYPE_CHECKING:
    from zoo_ascend.platform import Platform
    from zoo_runner.execution.build import Build
    from zoo_runner.execution.source import Source
    from zoo_runner.tuning.edges import TunedLaunch
    from zoo_runner.tuning.model import Tuned

# For each height of tile, batches and prompts whose prefill and decode steps launch it.
_RUNS = {16: [(1, 520)], 64: [(1, 60), (4, 8)], 128: [(1, 520), (65, 2)]}


@options.with_model_options(without=["speculative", "data_parallel_size"])
def tune(
    model: options.Model,
    kernel: Annotated[
        str | None, Option(metavar="NAME", help="Only this kernel, as `zoo info` names it.")
    ] = None,
    edges: Annotated[
        int | None,
        Option(
            metavar="BATCH",
            help="Search a decode step of this batch for barriers that edges can replace.",
        ),
    ] = None,
    output: Annotated[
        Path | None,
        Option(metavar="FILE.json", help="Where to write.", show_default="the plugin's tiles.json"),
    ] = None,
    *,
    model_options: options.ModelOptions,
    json: options.Json = False,
) -> None:
    """Search for quicker tilings, validate the best, and write them for the plugin to ship."""
    from zoo_ascend.platforms import Npu
    from zoo_runner.choice import choose
    from zoo_runner.execution.dry_run import dry_network
    from zoo_runner.execution.kernels import with_tiles
    from zoo_runner.execution.tiles import Tiles, tiles_file
    from zoo_runner.tuning.edges import tune_edges
    from zoo_runner.tuning.model import tune_model

    if kernel and edges is not None:
        raise ZooError("--edges searches whole launches, so it takes no --kernel")
    source, build, target = choose(model, **model_options)
    if model_options["override"] and not output:
        raise ZooError("with --override, give --output: the plugin does not ship your kernel")
    file = output or tiles_file(source.plugin)
    # Reading it refuses any file that is not a plugin's tilings.
    (destination := OutputFile(file, "--output", signature=b"")).check()
    shipped = Tiles.read(file if file.exists() else tiles_file(source.plugin))
    card = target if isinstance(target, Npu) else None
    results: list[Tuned] = []
    launches: list[TunedLaunch] = []
    with terminal.showing_progress():
        if edges is None:
            plain = replace(source, plugin=with_tiles(source.plugin, Tiles()))
            results = tune_model(dry_network(plain, build, routed=True), kernel, card)
            found = {one.case: one.tiling for one in results}
            tiles = replace(shipped, by_case={**shipped.by_case, **found})
            tuned = replace(source, plugin=with_tiles(source.plugin, tiles))
            _validate(tuned, build, target, results)
        else:
            tiled = replace(source, plugin=with_tiles(source.plugin, Tiles(shipped.by_case)))
            launches = tune_edges(dry_network(tiled, build, routed=True), edges, card)
            chosen = {one.key: one.edges for one in launches}
            tiles = replace(shipped, edges={**shipped.edges, **chosen})
    changed = tiles.to_json() != shipped.to_json() or output is not None
    if changed:
        destination.write(tiles.to_json().encode())
    if json:
        report = {
            "format_version": 1,
            "written": str(file) if changed else None,
            "kernels": [{**vars(one), "case": vars(one.case)} for one in results],
            "launches": [{**vars(one), "key": one.key._asdict()} for one in launches],
        }
        terminal.print_json(report)
        return
    if target.name != "npu":
        terminal.say("Simulated µs of a 910B, with the launch. Not measured on hardware.", "yellow")
    if edges is None:
        _show(results)
    else:
        _show_edges(launches)
    terminal.say(f"Wrote {file}" if changed else f"Nothing beats {file}, so it stays as it is.")


def _validate(
    source: "Source", build: "Build", platform: "Platform", results: "list[Tuned]"
) -> None:
    from zoo_runner.execution.dry_run import dry_network
    from zoo_runner.validation.cases.settings import Settings
    from zoo_runner.validation.run import run_validation

    limit = dry_network(source, build).config.context_limit - 1
    runs = {run for one in results if one.tiling for run in _RUNS[one.case.rows]}
    for batch, prompt in sorted(runs):
        settings = Settings(build, batch=batch, prompt_len=min(prompt, limit), decode_steps=1)
        if failure := run_validation(source, platform, settings).first_failure:
            terminal.error(
                f"The quickest tilings fail the validation at stage {failure.stage}, "
                "so nothing was written."
            )
            raise typer.Exit(1)


def _show_edges(launches: "list[TunedLaunch]") -> None:
    rows = (
        [
            *(one.key.launch, ", ".join(one.ops) or "none"),
            *(f"{one.before:,.1f}", f"{one.after:,.1f}", str(one.tried), str(one.refused)),
        ]
        for one in launches
    )
    terminal.table(["launch", "edges into", "µs before", "µs after", "tried", "refused"], rows)


def _show(results: "list[Tuned]") -> None:
    from zoo_runner.tuning.search import described

    rows = (
        [
            *(one.kernel, str(one.case.rows), described(one.tiling) or "the op's own"),
            *(f"{one.before:,.1f}", f"{one.after:,.1f}", str(one.tried), str(one.refused)),
        ]
        for one in results
    )
    terminal.table(["kernel", "rows", "tiling", "µs before", "µs after", "tried", "refused"], rows)
    if any(one.tiling for one in results):
        terminal.say("The model passes its validation with these tilings.", "green")
