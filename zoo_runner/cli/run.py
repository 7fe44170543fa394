"""`zoo run`: validate, generate or compile."""

import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Option

import zoo_core
from zoo_core.errors import ZooError
from zoo_runner.cli import options, render, terminal, verdict

_VALIDATE, _GENERATE, _COMPILE = "Validate", "Generate", "Compile"
_RUNNING = ("platform", "device", "seed")
_GENERATING = (
    *_RUNNING,
    "max_tokens",
    "temperature",
    "top_p",
    "top_k",
    "raw",
    "thinking",
    "enforce_eager",
)
# What each mode takes, beyond the model, its weights and its dtype.
_MODE_OPTIONS = {
    "validate": (
        *_RUNNING,
        "layers",
        "batch",
        "prompt_len",
        "decode_steps",
        "only",
        "twin",
        "save_data",
        "golden_data",
        "report",
        "dump",
    ),
    "prompt": _GENERATING,
    "prompt_file": _GENERATING,
    "compile_only": ("platform", "dump_passes", "dump_code"),
}


def _option(panel: str, text: str, *flags: str, **settings: Any) -> Any:
    return Option(*flags, help=text, rich_help_panel=panel, **settings)


@options.with_model_options(without=["data_parallel_size"])
def run(
    context: typer.Context,
    model: options.Model,
    validate: Annotated[
        bool, _option(_VALIDATE, "Compare with transformers, layer by layer.", "--validate")
    ] = False,
    layers: Annotated[int | None, _option(_VALIDATE, "Only the first N layers.", min=1)] = None,
    batch: Annotated[int | None, _option(_VALIDATE, "Sequences.", min=1, show_default="3")] = None,
    prompt_len: Annotated[
        int | None, _option(_VALIDATE, "The longest prompt.", min=1, show_default="520")
    ] = None,
    decode_steps: Annotated[
        int | None, _option(_VALIDATE, "Cached steps after it.", min=0, show_default="4")
    ] = None,
    only: Annotated[
        str | None, _option(_VALIDATE, "Just one stage, such as 3:mlp.", metavar="LAYER:STAGE")
    ] = None,
    twin: Annotated[
        Literal["logic", "w8a8", "precision", "engine"] | None,
        _option(_VALIDATE, "Just this run of the thin twin."),
    ] = None,
    save_data: Annotated[
        Path | None, _option(_VALIDATE, "Store the inputs and reference outputs.", metavar="DIR")
    ] = None,
    golden_data: Annotated[
        Path | None, _option(_VALIDATE, "Replay those, without transformers.", metavar="DIR")
    ] = None,
    report: Annotated[
        Path | None, _option(_VALIDATE, "Also write a page of plots.", metavar="FILE.html")
    ] = None,
    dump: Annotated[
        Path | None, _option(_VALIDATE, "Save the wrong op with its inputs.", metavar="DIR")
    ] = None,
    prompt: Annotated[str | None, _option(_GENERATE, "Answer this text.")] = None,
    prompt_file: Annotated[
        Path | None, _option(_GENERATE, "Answer this file's text.", metavar="FILE")
    ] = None,
    max_tokens: Annotated[int, _option(_GENERATE, "The most new tokens.")] = 128,
    temperature: Annotated[float, _option(_GENERATE, "0 is greedy.")] = 0.0,
    top_p: Annotated[float, _option(_GENERATE, "Sample within this much probability.")] = 1.0,
    top_k: Annotated[int, _option(_GENERATE, "Sample among this many; 0 is all.")] = 0,
    raw: Annotated[bool, _option(_GENERATE, "Use no chat template.", "--raw")] = False,
    thinking: Annotated[
        bool | None,
        _option(_GENERATE, "Switch the model's reasoning on or off.", "--thinking/--no-thinking"),
    ] = None,
    enforce_eager: options.EnforceEager = False,
    compile_only: Annotated[
        bool, _option(_COMPILE, "Lower every kernel. Needs no weights.", "--compile-only")
    ] = False,
    dump_passes: Annotated[
        Path | None, _option(_COMPILE, "Keep each pass's graphs here.", metavar="DIR")
    ] = None,
    dump_code: Annotated[
        Path | None, _option(_COMPILE, "Keep each task's device C++ here.", metavar="DIR")
    ] = None,
    *,
    model_options: options.ModelOptions,
    seed: Annotated[int | None, Option(min=0, help="For synthetic data, or sampling.")] = None,
    json: options.Json = False,
) -> None:
    """Validate a model, generate with it, or compile its kernels."""
    _check_mode(context)
    if validate:
        from zoo_runner.cli.page import check_writable, write_page

        if report:
            check_writable(report)
        with terminal.showing_progress():
            result = zoo_core.validate(
                model,
                layers=layers,
                batch=batch,
                prompt_len=prompt_len,
                decode_steps=decode_steps,
                seed=seed or 0,
                only=only,
                twin=twin,
                save_data=save_data,
                golden_data=golden_data,
                dump=dump,
                **model_options,
            )
        terminal.print_json(result.to_json()) if json else verdict.show(result)
        if report:
            write_page(result, report)
        raise typer.Exit(0 if result.verdict == "pass" else 1)
    if prompt_file:
        from zoo_runner.checkpoint.files import read_text

        prompt = read_text(prompt_file).removesuffix("\n")  # editors end the last line
    if prompt is not None:
        from zoo_runner.engine.sampling import Sampling

        if raw and thinking is not None:
            raise ZooError(
                "--thinking and --no-thinking go to the chat template, which --raw skips"
            )
        sampling: dict[str, Any] = {"temperature": temperature, "top_p": top_p, "top_k": top_k}
        Sampling(max_tokens=max_tokens, seed=seed, **sampling)  # refuse before any download
        with terminal.showing_progress():
            loaded = zoo_core.load(model, enforce_eager=enforce_eager, **model_options)
        (completion,) = loaded.generate(
            [prompt],
            max_tokens,
            seed=seed,
            chat=not raw,
            chat_template_kwargs=None if thinking is None else {"enable_thinking": thinking},
            **sampling,
            **({} if json else _streaming()),
        )
        if json:
            fields = {k: v for k, v in asdict(completion).items() if k != "logprobs"}
            terminal.print_json({"platform": loaded.platform, **fields})
        else:
            render.end_of_completion(completion)
        return
    from zoo_runner.cli.compile import compile_only as compile_kernels

    compile_kernels(model, model_options, dump_passes=dump_passes, dump_code=dump_code, json=json)


def _streaming() -> dict[str, Any]:
    """The answer goes to stdout, and the reasoning before it to stderr."""
    line_is_open = False

    def on_reasoning(_: int, text: str) -> None:
        nonlocal line_is_open
        line_is_open = True
        with redirect_stdout(sys.stderr):
            terminal.stream(text)

    def on_text(_: int, text: str) -> None:
        nonlocal line_is_open
        if line_is_open:
            print("\n", file=sys.stderr)
            line_is_open = False
        terminal.stream(text)

    return {"on_reasoning": on_reasoning, "on_text": on_text}


def _check_mode(context: typer.Context) -> None:
    """An option that would be ignored is refused, so that no run does less than was asked."""

    def flag(name: str) -> str:
        return "--" + name.replace("_", "-")

    sources = {name: context.get_parameter_source(name) for name in context.params}
    given = [name for name, source in sources.items() if source and source.name != "DEFAULT"]
    modes = [mode for mode in _MODE_OPTIONS if mode in given]
    if len(modes) != 1:
        raise ZooError(
            "give exactly one of --validate, --prompt TEXT, --prompt-file FILE and --compile-only"
        )
    for name in given:
        owners = [mode for mode, names in _MODE_OPTIONS.items() if name in names]
        if owners and modes[0] not in owners:
            goes_with = " or ".join(map(flag, owners))
            raise ZooError(f"{flag(name)} goes with {goes_with}, not {flag(modes[0])}")
