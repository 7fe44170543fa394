"""`zoo run --compile-only`."""

from dataclasses import asdict
from pathlib import Path

import typer

from zoo_runner.cli import options, render, terminal


def compile_only(
    model: str,
    model_options: options.ModelOptions,
    *,
    dump_passes: Path | None,
    dump_code: Path | None,
    json: bool,
) -> None:
    """Compiling is the same on every platform, but one that is missing is still an error."""
    from zoo_runner.choice import choose
    from zoo_runner.profiling.compiling import compile_model

    with terminal.showing_progress():
        source, build, _ = choose(model, **model_options)
        kernels = compile_model(source, build, dump_passes, dump_code)
    if json:
        terminal.print_json({"model": source.name, "kernels": [asdict(k) for k in kernels]})
    else:
        render.compiled(kernels, dump_passes)
        if dump_code:
            terminal.say(f"Each task's device C++ is in {dump_code}")
    if any(kernel.races for kernel in kernels):
        raise typer.Exit(1)
