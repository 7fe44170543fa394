"""Options that several commands take."""

from typing import Annotated, Literal

from typer import Argument, Option

Model = Annotated[
    str, Argument(metavar="MODEL", help="A name from `zoo list`, a checkpoint folder or a hub id.")
]
Weights = Annotated[
    str | None, Option(metavar="DIR|HUB_ID", help="The checkpoint to use for a listed name.")
]
Revision = Annotated[str | None, Option(help="A branch, tag or commit on the hub.")]
Platform = Annotated[
    Literal["auto", "npu", "emu", "sim"], Option(help="auto is npu if there is a card, else emu.")
]
Device = Annotated[int | None, Option(min=0, help="Which Ascend card.")]
Dtype = Annotated[Literal["bfloat16", "float32"], Option(help="Of weights and matmul inputs.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Speculative = Annotated[
    Literal["mtp"] | None, Option(help="Draft with the checkpoint's MTP layer.")
]
Quantization = Annotated[
    Literal["w8a8"] | None, Option(help="INT8 weights and activations in projections and experts.")
]
Ranks = Annotated[int, Option(min=1, help="Split each layer across this many devices.")]
Groups = Annotated[
    int, Option(min=1, help="Groups of ranks, each with its own requests and cache.")
]
EnforceEager = Annotated[
    bool, Option("--enforce-eager", help="Do not record decode steps and replay them.")
]
Plugin = Annotated[
    str | None, Option(metavar="PACKAGE", help="Which plugin, where two claim the model.")
]
Override = Annotated[
    list[str] | None,
    Option(metavar="OP=FILE.py:NAME", help="Use your variant of a kernel. Can be repeated."),
]
