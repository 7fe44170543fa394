"""`zoo mutate`."""

from typing import Annotated

from typer import Option

from zoo_runner.cli import options, terminal


@options.with_model_options(only=["weights", "revision", "speculative", "plugin"])
def mutate(
    model: options.Model,
    count: Annotated[int, Option(min=1, help="How many faults to plant, one at a time.")] = 50,
    seed: Annotated[int, Option(min=0, help="For the choice of faults, and the data.")] = 0,
    *,
    model_options: options.ModelOptions,
    json: options.Json = False,
) -> None:
    """Plant faults in the kernels, and list those that a validation would miss."""
    from zoo_runner.choice import choose
    from zoo_runner.execution.build import Build
    from zoo_runner.validation.mutation.campaign import run_campaign

    with terminal.showing_progress():
        source, _, _ = choose(model, **model_options)
        outcome = run_campaign(source, Build(speculative=model_options["speculative"]), count, seed)
    if json:
        terminal.print_json(outcome.to_json())
        return
    if outcome.survivors:
        rows = ([one.kernel, one.source, one.change] for one in outcome.survivors)
        terminal.table(["survivor", "source", "change"], rows)
        terminal.say()
    if outcome.unreached:
        lines = ([line.kernel, line.source] for line in outcome.unreached)
        terminal.table(["never runs, so no fault was planted", "source"], lines)
        terminal.say()
    share = outcome.caught / outcome.tried
    terminal.say(
        f"The validation caught {outcome.caught} of {outcome.tried} faults ({share:.1%}).", "bold"
    )
    if outcome.survivors:
        terminal.say("Read each survivor: it changes no result, or the validation is blind to it.")
