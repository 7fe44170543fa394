"""The commands, and those that need no weights."""

from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from zoo_core.discovery.registry import BrokenPlugin, Plugin, Registry
from zoo_runner.cli import exec as exec_command
from zoo_runner.cli import options, render, terminal
from zoo_runner.cli.bench import bench
from zoo_runner.cli.doctor import doctor
from zoo_runner.cli.mutate import mutate
from zoo_runner.cli.profile import profile
from zoo_runner.cli.run import run
from zoo_runner.cli.serve import serve
from zoo_runner.cli.tune import tune

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, no_args_is_help=True)


def _show_version(asked: bool) -> None:
    if asked:
        terminal.say(f"zoo {version('zoo-core')}")
        raise typer.Exit


@app.callback()
def zoo(
    _: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """PyPTO kernels for Ascend NPUs: run, validate and profile them, with or without a card."""


app.command()(run)
app.command("exec", context_settings=exec_command.SETTINGS)(exec_command.execute)
app.command()(mutate)
app.command()(profile)
app.command()(tune)
app.command()(bench)
app.command()(serve)
app.command()(doctor)


@app.command("list")
def list_models(json: options.Json = False) -> None:
    """List the installed plugins' models."""
    registry = Registry()
    for broken in registry.broken:
        terminal.warn(f"Plugin {broken.distribution} did not load: {broken.reason}")
    models = [
        {"name": model.name, "plugin": plugin.distribution, "repository": model.repository}
        for plugin, model in registry.models()
    ]
    if json:
        terminal.print_json(models)
    elif models:
        rows = ([cell or "" for cell in model.values()] for model in models)
        terminal.table(["model", "plugin", "weights on the hub"], rows)
    else:
        terminal.say("No models: each family is a plugin, and none is installed.")


@app.command()
def plugins(json: options.Json = False) -> None:
    """List the installed plugins, and why any did not load."""
    registry = Registry()
    found: list[Plugin | BrokenPlugin] = [*registry.plugins, *registry.broken]
    rows: list[dict[str, Any]] = [
        {
            "name": plugin.distribution,
            "version": plugin.version,
            "status": "ok" if isinstance(plugin, Plugin) else "broken",
            "reason": None if isinstance(plugin, Plugin) else plugin.reason,
            "model_types": [*plugin.family.model_types] if isinstance(plugin, Plugin) else [],
            "models": [model.name for owner, model in registry.models() if owner is plugin],
        }
        for plugin in found
    ]
    if json:
        terminal.print_json(rows)
    else:
        render.plugins(rows)


@app.command()
def new_plugin(
    name: Annotated[str, Argument(help="Lower-case letters and digits, joined by hyphens.")],
) -> None:
    """Write ./zoo-NAME: a small plugin that validates as it is."""
    from zoo_runner.cli.scaffold import write_plugin

    folder = write_plugin(name, Path())
    terminal.say(f"Wrote {folder}. Its README says what to change. First:")
    terminal.say(f"  pip install -e ./{folder}")
    terminal.say(f"  zoo run {folder.name.removeprefix('zoo-')}-tiny --validate")


@app.command()
@options.with_model_options(without=["platform", "device", "override"])
def info(
    model: options.Model,
    context: Annotated[
        int | None, Option(help="Tokens in a sequence.", show_default="32768, or the model's limit")
    ] = None,
    sequences: Annotated[int, Option(help="How many sequences the caches must hold.")] = 1,
    card_gb: options.CardGb = 64,
    *,
    model_options: options.ModelOptions,
    json: options.Json = False,
) -> None:
    """Show a model's sizes, the cards that it needs, and its kernels."""
    from zoo_runner.choice import choose
    from zoo_runner.profiling.describing import describe

    source, build, _ = choose(model, **model_options)
    description = describe(source, build, context, sequences, card_gb)
    if json:
        terminal.print_json(asdict(description))
    else:
        render.description(description)
