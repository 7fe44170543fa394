"""The layouts and the server's flags with which a load fits its cards."""

import shlex
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from math import ceil

from zoo_core.errors import ZooError
from zoo_core.plugin.step import PAGE_SIZE, pages_for
from zoo_runner.bench.load import Load
from zoo_runner.engine.memory import SERVER_REQUESTS, CacheSize, Room
from zoo_runner.engine.scheduler import STEP_TOKENS
from zoo_runner.execution.build import MOST_RANKS, Build
from zoo_runner.profiling.layouts import Layouts


@dataclass(frozen=True)
class Deployment:
    """A server's options, and the caches that it makes for them."""

    build: Build
    max_requests: int
    cache_tokens: int | None
    cache_size: CacheSize

    def serve_command(self, model: str, options: Mapping[str, object]) -> str:
        """`options` are the user's others, by their keywords. Defaults are left out."""
        defaults = {**asdict(Build()), "max_requests": SERVER_REQUESTS}
        limits = {"max_requests": self.max_requests, "cache_tokens": self.cache_tokens}
        flags = []
        for name, value in {**options, **asdict(self.build), **limits}.items():
            if value is not False and value != defaults.get(name):
                flags += [f"--{name.replace('_', '-')}", *([] if value is True else [str(value)])]
        words = [*flags, "--", model] if model.startswith("-") else [model, *flags]
        return shlex.join(["zoo", "serve", *words])


def on_fewest_cards(layouts: Layouts, load: Load, cache_tokens: int | None) -> list[Deployment]:
    """Each holds every client's request at its full length, or else the cache that was given."""
    if cache_tokens is not None:
        builds = layouts.on_fewest_cards(1, cache_tokens)
        wanted = f"a cache of {cache_tokens:,} tokens"
    else:
        builds = layouts.on_fewest_cards(load.concurrency, load.context)
        wanted = f"{load.concurrency:,} requests of {load.context:,} tokens"
    if not builds:
        room = layouts.room(layouts.layout(1, 1))
        size = _needed(room, load.concurrency, load.context, cache_tokens)
        raise ZooError(
            f"no layout of up to {MOST_RANKS} cards holds {wanted}. "
            f"Undivided, {_numbers(layouts, room, size)}"
        )
    return [deployment(layouts, build, load, cache_tokens) for build in builds]


def deployment(layouts: Layouts, build: Build, load: Load, cache_tokens: int | None) -> Deployment:
    """With as few flags as hold the load. If the answers do not all fit, some are preempted."""
    room, each = layouts.room(build), ceil(load.concurrency / build.data_parallel_size)
    if cache_tokens is None:
        _require_room(layouts, build, load)
    elif pages_for(cache_tokens) < pages_for(load.context):
        raise ZooError(
            f"a request has {load.context:,} tokens, more than --cache-tokens {cache_tokens:,}"
        )

    def served(requests: int, tokens: int | None) -> Deployment:
        size = room.cache_size(requests, tokens and pages_for(tokens))
        return Deployment(build, requests, tokens, size)

    queue = max(load.concurrency, SERVER_REQUESTS)
    if cache_tokens is not None:
        given = served(queue, cache_tokens)
        if room.bytes_of(given.cache_size) > room.bytes:
            numbers = _numbers(layouts, room, given.cache_size)
            raise ZooError(f"--cache-tokens {cache_tokens:,} does not fit: on each rank, {numbers}")
        return given
    pages = each * pages_for(load.context)
    for usual in (served(queue, None), served(load.concurrency, None)):
        if usual.cache_size.pages >= pages and usual.cache_size.slots >= each:
            return usual
    most = room.pages_beside(each)
    fullest = served(load.concurrency, None)
    if fullest.cache_size.pages == most and fullest.cache_size.slots >= each:
        return fullest
    return served(load.concurrency, min(pages, most) * PAGE_SIZE)


def _require_room(layouts: Layouts, build: Build, load: Load) -> None:
    """Without room for every prompt, the clients could never all be served at once."""
    room, each = layouts.room(build), ceil(load.concurrency / build.data_parallel_size)
    if each > STEP_TOKENS:
        groups = ceil(load.concurrency / STEP_TOKENS)
        raise ZooError(
            f"a group runs at most {STEP_TOKENS} requests at once, so --concurrency "
            f"{load.concurrency:,} needs --data-parallel-size {groups}"
        )
    pages = max(each * pages_for(load.input_len), pages_for(load.context))
    if room.pages_beside(each) < pages:
        cards, size = build.world_size, _needed(room, each, load.context, None)
        raise ZooError(
            f"{load.concurrency:,} requests of {load.context:,} tokens do not fit {cards} "
            f"card{'s' * (cards > 1)}, with room for "
            f"{room.groups * room.sequences(load.context):,}: on each rank, "
            f"{_numbers(layouts, room, size)}. Leave out the parallel sizes to find those that fit"
        )


def _needed(room: Room, sequences: int, context: int, cache_tokens: int | None) -> CacheSize:
    if cache_tokens is not None:
        return room.cache_size(1, pages_for(cache_tokens))
    pages = sequences * pages_for(context)
    return room.cache_size(sequences, pages)._replace(slots=sequences)


def _numbers(layouts: Layouts, room: Room, size: CacheSize) -> str:
    weights, caches = layouts.usable_bytes - room.bytes, room.bytes_of(size)
    return (
        f"the weights take {weights / 1e9:,.1f} GB and the caches {caches / 1e9:,.1f} GB, and a "
        f"card of {layouts.card_bytes / 1e9:g} GB has {max(layouts.usable_bytes, 0) / 1e9:,.1f} GB "
        "for them"
    )
