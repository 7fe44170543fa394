"""Decide what each step runs: first come, first served, with long prompts in chunks."""

from collections import deque

from zoo_core.plugin.step import PAGE_SIZE, Chunk, pages_for
from zoo_runner.engine.pages import PagePool
from zoo_runner.engine.request import Request
from zoo_runner.engine.snapshots import Snapshots

STEP_TOKENS = 512  # bounds a step's activations


class Scheduler:
    """When pages run out, the newest request gives its own up, and is recomputed later.

    The oldest therefore always advances, provided that each would fit in the pool alone.
    Pages alone cannot resume a model that keeps state for each sequence, so it needs `snapshots`.
    """

    def __init__(
        self, pages: int, slots: int, *, drafting: bool, snapshots: Snapshots | None = None
    ) -> None:
        self.pool, self.slots = PagePool(pages), slots
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.preemptions = 0
        self._free_slots = list(range(slots))
        self._snapshots = snapshots
        self._lookahead = int(drafting)  # the MTP layer caches each position with the next token

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.running)

    @property
    def pages_in_hand(self) -> int:
        """What its running and waiting requests need for the tokens that they have."""
        return sum(pages_for(request.length) for request in (*self.running, *self.waiting))

    def pages_cached(self, request: Request) -> int:
        return self.pool.known(request.page_keys(request.length - 1, self._lookahead))

    def add(self, request: Request) -> None:
        if not request.done:
            self.waiting.append(request)

    def remove(self, request: Request) -> None:
        if request in self.waiting:
            self.waiting.remove(request)
        elif request in self.running:
            self.running.remove(request)
            self.pool.release(request.pages)
            self._free_slots.append(request.slot)
            request.pages, request.cached, request.draft = [], 0, None

    def plan(self) -> dict[Request, Chunk]:
        chunks: dict[Request, Chunk] = {}
        room, preemptions, skipped = STEP_TOKENS, self.preemptions, 0
        while room:
            pages_are_short = self.preemptions > preemptions
            place = len(chunks) + skipped
            if place == len(self.running) and (pages_are_short or not self._admit()):
                break
            request = self.running[place]
            if not request.ready:
                skipped += 1
                continue
            most = self._tokens_before_a_snapshot(request, room)
            chunk = request.next_chunk(most)
            needed = max(0, pages_for(chunk.end) - len(request.pages))
            if needed > self.pool.free:
                self._preempt(self.running[-1])
                continue
            request.pages += self.pool.take(needed)
            chunks[request] = request.next_chunk(most)
            room -= len(chunk.token_ids)
        return chunks

    def settle(self, chunks: dict[Request, Chunk]) -> None:
        """After a step: offer the pages that it filled, and free those of finished requests."""
        for request, chunk in chunks.items():
            # The MTP layer does not run for a finished request, so its last page may lack a row.
            if not request.error and not (self._lookahead and request.done):
                keys = request.page_keys(request.cached, self._lookahead)
                for page in range(chunk.start // PAGE_SIZE, len(keys)):
                    self.pool.publish(request.pages[page], keys[page])
                if self._snapshots and request.cached == chunk.end == len(keys) * PAGE_SIZE:
                    self._snapshots.save(keys[-1], request.slot)
            if request.done:
                self.remove(request)

    def _tokens_before_a_snapshot(self, request: Request, room: int) -> int:
        """State can be copied only between steps, so a chunk ends where a copy is worth having."""
        if not self._snapshots:
            return room
        edges = (request.fork, (request.length - 1) // PAGE_SIZE * PAGE_SIZE)
        return min([room, *(edge - request.cached for edge in edges if edge > request.cached)])

    def _admit(self) -> bool:
        if not self.waiting or not self._free_slots:
            return False
        request = self.waiting[0]
        # A token runs if its logits are needed, as the last one's always are.
        needed_from = request.unscored.start if request.unscored else request.length - 1
        keys = request.page_keys(needed_from, self._lookahead)
        shared = self.pool.share(keys)
        if self._snapshots:
            request.fork = len(shared) * PAGE_SIZE
            resumable = self._snapshots.longest(keys[: len(shared)])
            self.pool.release(shared[resumable:])
            del shared[resumable:]
        needed = pages_for(request.length) - len(shared)
        if needed > self.pool.free:
            self.pool.release(shared)
            return False
        request.pages, request.cached = shared + self.pool.take(needed), len(shared) * PAGE_SIZE
        request.slot = self._free_slots.pop()
        if self._snapshots and shared:
            self._snapshots.restore(keys[len(shared) - 1], request.slot)
        if request.length == request.prompt_length:
            request.reused = request.cached
        self.running.append(self.waiting.popleft())
        return True

    def _preempt(self, request: Request) -> None:
        self.remove(request)
        self.waiting.appendleft(request)
        self.preemptions += 1
