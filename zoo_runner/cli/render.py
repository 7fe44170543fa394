"""Results as a person reads them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from rich.filesize import decimal as size

from zoo_runner.cli.terminal import say, table, warn

if TYPE_CHECKING:
    from pathlib import Path

    from zoo_runner.engine.model import Completion
    from zoo_runner.profiling.compiling import Compiled
    from zoo_runner.profiling.describing import Description
    from zoo_runner.validation.report import Report

_BUFFERS = {"l0a": "L0A KB", "l0b": "L0B KB", "l0c": "L0C KB", "l1": "L1 KB", "vector": "vector KB"}


def built_for(built: Report | Description) -> str:
    ranks = f"{built.tensor_parallel_size} ranks" if built.tensor_parallel_size > 1 else None
    return ", ".join(filter(None, [built.dtype, built.quantization, ranks]))


def end_of_completion(completion: Completion) -> None:
    say()
    if completion.drafted:
        rate = completion.accepted / completion.drafted
        warn(f"MTP: {completion.accepted} of {completion.drafted} drafts accepted ({rate:.0%})")
    if completion.finish_reason == "length":
        warn(f"Cut off after {len(completion.token_ids)} tokens, by --max-tokens or the context.")


def plugins(rows: list[dict[str, Any]]) -> None:
    def cells(row: dict[str, Any]) -> list[str]:
        offer = row["reason"] or ", ".join(row["models"])
        return [row["name"], row["version"], row["status"], ", ".join(row["model_types"]), offer]

    if rows:
        table(["plugin", "version", "status", "model_type", "models, or why not"], map(cells, rows))
    else:
        say("No plugin is installed. `zoo new-plugin NAME` starts one.")


def description(model: Description) -> None:
    groups, assumed, state = model.data_parallel_size, model.assumed, model.cache_bytes_per_sequence
    cards, split = groups * model.tensor_parallel_size, built_for(model)
    each = ", each rank" if cards > 1 else ""
    room = _sequences(model.room, assumed.context)
    if groups > 1:
        split += f" in each of {groups} groups" if cards > groups else f", {groups} groups"
        if model.room_in_one_group is not None:
            room += f"; {model.room_in_one_group:,} without data parallelism"
    facts = {
        "model": model.name,
        "plugin": model.plugin,
        "model_type": model.model_type,
        "weights on the hub": model.repository,
        "parameters": f"{model.parameters:,}",
        "built for": split,
        f"weights{each}": size(model.weight_bytes),
        f"cache a token{each}": size(model.cache_bytes_per_token),
        f"state a sequence{each}": state and size(state),
        "assumed": f"{_sequences(assumed.sequences, assumed.context)}, "
        f"in {assumed.usable_share:.0%} of each card",
        "kept for PyPTO's workspace": f"{size(assumed.workspace_bytes)} of that, on each card",
        f"{assumed.card_bytes / 1e9:g} GB cards needed": model.cards or "no split fits",
        f"room on {cards} card{'s' * (cards > 1)}": room,
        "layers": ", ".join(f"{count} {kind}" for kind, count in model.layers.items()),
        "hidden size": f"{model.hidden_size:,}",
        "vocabulary": f"{model.vocabulary:,}",
        "context limit": f"{model.context_limit:,}",
    }
    table(["", ""], ((name, str(value)) for name, value in facts.items() if value))
    say()
    table(["kernel", "source"], model.kernel_sources.items())


def _sequences(count: int, tokens: int) -> str:
    return f"{count:,} sequence{'s' * (count != 1)} of {tokens:,} tokens"


def compiled(kernels: list[Compiled], dumped_to: Path | None) -> None:
    def cells(kernel: Compiled) -> list[str]:
        used = (f"{kernel.buffers[name] / 1024:,.0f}" for name in _BUFFERS)
        return [
            kernel.name,
            kernel.stage,
            f"{kernel.seconds:.1f} s",
            *used,
            size(kernel.workspace_bytes),
        ]

    table(
        ["kernel", "tiled for", "compile time", *_BUFFERS.values(), "workspace"],
        map(cells, kernels),
    )
    say()
    passed = f"All {len(kernels)} went through every PyPTO pass"
    for race in dict.fromkeys(race for kernel in kernels for race in kernel.races):
        say(str(race), "red")
    if racy := sum(bool(kernel.races) for kernel in kernels):
        say(f"FAIL: {passed}, but {racy} would race on a card. Nothing was run.", "bold red")
    else:
        say(f"{passed}, and no race was found. Nothing was run.", "bold green")
    if dumped_to:
        say(f"Each pass's graphs are in {dumped_to}")
