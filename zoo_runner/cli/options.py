"""Options that several commands take."""

from collections.abc import Callable, Collection
from functools import wraps
from inspect import Signature, signature
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

Command = Callable[..., None]
Model = Annotated[
    str, Argument(metavar="MODEL", help="A name from `zoo list`, a checkpoint folder or a hub id.")
]
Device = Annotated[int | None, Option(min=0, help="Which Ascend card.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
EnforceEager = Annotated[
    bool, Option("--enforce-eager", help="Do not capture decode steps and replay them.")
]
Trace = Annotated[Path | None, Option(metavar="DIR", help="Write Perfetto traces and task graphs.")]
CardGb = Annotated[float, Option(help="A card's free memory, in GB.")]
CacheTokens = Annotated[
    int | None,
    Option(
        help="The size of the cache that a group's requests share.",
        show_default="what fits on a card, and 32768 on a CPU",
    ),
]
TENSOR_PARALLEL = "Split each layer across this many devices."
DATA_PARALLEL = "Groups of ranks, each with its own requests and cache."
ModelOptions = dict[str, Any]
"""The values of the options that choose and build a model, as keywords of `choose`."""


def _model_options(
    weights: Annotated[
        str | None, Option(metavar="DIR|HUB_ID", help="The checkpoint to use for a listed name.")
    ] = None,
    revision: Annotated[str | None, Option(help="A branch, tag or commit on the hub.")] = None,
    platform: Annotated[
        Literal["auto", "npu", "emu", "sim"],
        Option(help="auto is npu if there is a card, else emu."),
    ] = "auto",
    device: Device = None,
    dtype: Annotated[
        Literal["bfloat16", "float32"], Option(help="Of weights and matmul inputs.")
    ] = "bfloat16",
    speculative: Annotated[
        Literal["mtp"] | None, Option(help="Draft with the checkpoint's MTP layer.")
    ] = None,
    quantization: Annotated[
        Literal["w8a8"] | None,
        Option(help="INT8 weights and activations in projections and experts."),
    ] = None,
    tensor_parallel_size: Annotated[int, Option(min=1, help=TENSOR_PARALLEL)] = 1,
    data_parallel_size: Annotated[int, Option(min=1, help=DATA_PARALLEL)] = 1,
    plugin: Annotated[
        str | None, Option(metavar="PACKAGE", help="Which plugin, where two claim the model.")
    ] = None,
    override: Annotated[
        list[str] | None,
        Option(metavar="OP=FILE.py:NAME", help="Use your variant of a kernel. Can be repeated."),
    ] = None,
) -> None:
    """Only its signature is used, which is where typer reads options."""


def with_model_options(
    *, only: Collection[str] = (), without: Collection[str] = ()
) -> Callable[[Command], Command]:
    """Give a command those options, in place of its parameter `model_options`, which gets them."""
    every = signature(_model_options).parameters
    added = [every[name] for name in only or every if name not in without]

    def decorate(command: Command) -> Command:
        @wraps(command)
        def gathering(**given: Any) -> None:
            gathered = {option.name: given.pop(option.name) for option in added}
            command(**given, model_options=gathered)

        own = signature(command).parameters.values()
        listed = [p for one in own for p in (added if one.name == "model_options" else [one])]
        keywords = [p.replace(kind=p.KEYWORD_ONLY) for p in listed]
        gathering.__signature__ = Signature(keywords)  # type: ignore[attr-defined]
        gathering.__annotations__ = {p.name: p.annotation for p in keywords}
        return gathering

    return decorate
