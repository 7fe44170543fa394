"""`zoo serve`."""

from contextlib import closing
from typing import Annotated, Literal

from typer import Option

from zoo_core.errors import ZooError
from zoo_runner.cli import options, terminal


@options.with_model_options()
def serve(
    model: options.Model,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    api_key: Annotated[
        str | None, Option(envvar="ZOO_API_KEY", help="Require this bearer token.")
    ] = None,
    cache_tokens: options.CacheTokens = None,
    max_requests: Annotated[
        int, Option(min=1, help="Running and waiting together. More get 429.")
    ] = 256,
    generation_config: Annotated[
        Literal["auto", "none"],
        Option(help="auto takes the default sampling settings from the checkpoint."),
    ] = "none",
    chat_format: Annotated[
        str | None,
        Option(
            "--chat-format",
            "--tool-call-parser",
            help="How the model writes tool calls, such as hermes. By default its template tells.",
        ),
    ] = None,
    *,
    model_options: options.ModelOptions,
    enforce_eager: options.EnforceEager = False,
) -> None:
    """Serve a model over OpenAI's API."""
    if api_key is not None and not (api_key and all("!" <= char <= "~" for char in api_key)):
        raise ZooError("--api-key must be one or more ASCII characters, with no spaces")
    try:
        from zoo_runner.serve.schemas import checkpoint_defaults
        from zoo_runner.serve.server import Server, bind, url_of
    except ModuleNotFoundError as error:
        raise ZooError(
            f"zoo serve needs {error.name}, from the extra zoo-core[serve]: "
            "in zoo's checkout, run pip install '.[serve]'"
        ) from error
    from zoo_core.plugin.step import PAGE_SIZE
    from zoo_runner.chat.formats import named_format
    from zoo_runner.choice import choose
    from zoo_runner.engine.memory import check_cache_tokens
    from zoo_runner.engine.start import start_engine

    check_cache_tokens(cache_tokens)
    with terminal.showing_progress():
        source, build, target = choose(model, published_weights=True, runs=True, **model_options)
        named = None if chat_format is None else named_format(chat_format, source.plugin.family)
        listener = bind(host, port)
        engine = start_engine(source, build, target, enforce_eager)
        engine.chat_format = named
    with closing(engine.network), listener:
        defaults = checkpoint_defaults(engine.folder) if generation_config == "auto" else {}
        with terminal.showing_progress():
            server = Server(
                engine,
                [source.name, str(source.weights)],
                api_key=api_key,
                cache_tokens=cache_tokens,
                most_requests=max_requests,
                defaults=defaults,
            )
            server.compile_every_variant()
        pages, slots, _ = engine.cache_size
        each = " in each group" if build.data_parallel_size > 1 else ""
        terminal.warn(
            f"The cache holds {pages * PAGE_SIZE:,} tokens{each}, "
            f"for up to {min(slots, max_requests):,} sequences at once."
        )
        if defaults:
            listed = ", ".join(f"{name} {value}" for name, value in defaults.items())
            terminal.warn(f"Defaults from generation_config.json: {listed}")
        if target.name != "npu":
            terminal.warn(
                f"Platform {target.name} runs the kernels on the CPU. It is here to test a "
                "deployment before the card is, not to serve users."
            )
        if api_key is None and not listener.getsockname()[0].startswith(("127.", "::1")):
            terminal.warn("Other machines can reach this server, and it has no --api-key.")
        server.drain_on_signals()
        listener.listen()
        terminal.say(
            f"Serving {source.name} at {url_of(listener)}/v1, "
            f"with a context of {engine.context_limit:,} tokens"
        )
        server.run(listener)
