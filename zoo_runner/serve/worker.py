"""The one thread that steps the engine, and the jobs that the event loop hands it."""

import asyncio
import logging
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from functools import partial
from queue import Empty, SimpleQueue

from zoo_core.errors import ZooError, first_line
from zoo_core.host.arguments import ArgumentError
from zoo_runner.chat.answer import Answer
from zoo_runner.chat.grammar import GrammarProcess
from zoo_runner.engine.engine import Engine
from zoo_runner.engine.request import FinishReason, Request
from zoo_runner.engine.sampling import Logprobs
from zoo_runner.engine.scheduler import STEP_TOKENS
from zoo_runner.serve.errors import ApiError, api_error
from zoo_runner.serve.metrics import Metrics

_IDLE_SECONDS = 0.5  # between looks at the other ranks
_CHOICES_AT_ONCE = 64  # of one job, which bounds what its sampling adds to a step
STALL_SECONDS = 120.0
"""A step that takes longer makes the server unhealthy until it ends."""


@dataclass
class ChoiceOutput:
    """What one of a call's choices gained in a step."""

    index: int
    answer: Answer = field(default_factory=Answer)
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprobs] = field(default_factory=list)
    finish_reason: FinishReason | None = None

    def extend(self, later: "ChoiceOutput") -> None:
        self.answer.extend(later.answer)
        self.token_ids += later.token_ids
        self.logprobs += later.logprobs
        self.finish_reason = later.finish_reason


class Job:
    """The choices of one HTTP call. Make it on the event loop."""

    def __init__(self, requests: list[Request], grammar: GrammarProcess | None) -> None:
        self.requests, self.grammar = requests, grammar
        self.places = len(requests)
        """In the queue. A request gives its place up when it ends, however slow its client is."""
        self.arrived = time.monotonic()
        self._loop = asyncio.get_running_loop()
        self._outputs: asyncio.Queue[ChoiceOutput | ApiError] = asyncio.Queue()

    def deliver(self, output: ChoiceOutput | ApiError) -> None:
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._receive, output)

    def _receive(self, output: ChoiceOutput | ApiError) -> None:
        if isinstance(output, ApiError) or output.finish_reason:
            self.places -= 1
        self._outputs.put_nowait(output)

    async def outputs(self) -> AsyncIterator[ChoiceOutput]:
        unfinished = len(self.requests)
        while unfinished:
            output = await self._outputs.get()
            if isinstance(output, ApiError):
                raise output
            unfinished -= output.finish_reason is not None
            yield output


@dataclass
class _Choice:
    job: Job
    index: int
    tokens_sent: int = 0


class Worker(threading.Thread):
    def __init__(self, engine: Engine, most_requests: int, on_fatal: Callable[[], None]) -> None:
        super().__init__(name="zoo engine", daemon=True)
        self.engine = engine
        self.metrics = Metrics(engine, lambda: sum(map(len, [*self._backlogs.values()])))
        self.fatal: Exception | None = None
        """Why no step can ever run again."""
        self._most_requests, self._on_fatal = most_requests, on_fatal
        self._jobs: set[Job] = set()  # the event loop's
        self._choices: dict[Request, _Choice] = {}  # this thread's
        self._backlogs: dict[Job, deque[Request]] = {}  # the choices that the scheduler lacks
        self._heartbeat = time.monotonic()
        self._commands: SimpleQueue[Callable[[], None] | None] = SimpleQueue()

    @property
    def status(self) -> str:
        if self.fatal or not self.is_alive():
            return "failed"
        return "stalled" if time.monotonic() - self._heartbeat > STALL_SECONDS else "ok"

    def require_room(self, count: int) -> None:
        """Any thread may ask."""
        most = self._most_requests
        if count > most:
            raise ApiError(400, f"{count} choices are more than --max-requests, {most}")
        if sum(job.places for job in [*self._jobs]) + count > most:
            raise ApiError(429, f"the queue is full: --max-requests is {most}", "queue_full")

    def submit(self, job: Job) -> None:
        self.require_room(len(job.requests))
        self._jobs.add(job)
        self._commands.put(partial(self._add, job))

    def release(self, job: Job) -> None:
        """Once for each job submitted. Whatever of it still runs is cancelled."""
        self._jobs.remove(job)
        self._commands.put(partial(self._cancel, job))

    def stop(self) -> None:
        self._commands.put(None)
        self.join()

    def run(self) -> None:
        while self._run_commands():
            self._heartbeat = time.monotonic()
            try:
                self.engine.network.check_alive()
                self._schedule()
                for request in self.engine.step() if self.engine.scheduler.busy else ():
                    self._report(request)
            except BaseException as raised:  # a panic in Rust code is not an Exception
                error = raised if isinstance(raised, Exception) else ZooError(first_line(raised))
                self.fatal = self.fatal or error
                self._backlogs.clear()
                for request in list(self._choices):
                    request.error = error
                    self._report(request)
                self._on_fatal()

    def _run_commands(self) -> bool:
        """Run the commands that have come, and wait for one if idle. False means stop."""
        try:
            while command := self._commands.get(not self._choices, _IDLE_SECONDS):
                command()
        except Empty:
            return True
        return False

    def _add(self, job: Job) -> None:
        self._backlogs[job] = deque(job.requests)
        for index, request in enumerate(job.requests):
            self._choices[request] = _Choice(job, index)

    def _schedule(self) -> None:
        """A job's prompts join the scheduler a step's worth at a time, so that jobs take turns."""
        step_tokens = STEP_TOKENS * len(self.engine.scheduler.groups)
        for job, backlog in list(self._backlogs.items()):
            active = [r for r in job.requests[: len(job.requests) - len(backlog)] if not r.done]
            due = sum(r.length - r.cached for r in active if r.length == r.prompt_length)
            while backlog and due < step_tokens and len(active) < _CHOICES_AT_ONCE:
                self.engine.scheduler.add(request := backlog.popleft())
                active.append(request)
                due += request.length
                if request.done:  # it only echoes its prompt
                    self._report(request)
            if not backlog:
                del self._backlogs[job]

    def _cancel(self, job: Job) -> None:
        self._backlogs.pop(job, None)
        for request in filter(self._choices.__contains__, job.requests):
            self._end(request)
        if job.grammar:
            job.grammar.close()

    def _end(self, request: Request) -> None:
        self.engine.scheduler.remove(request)
        self.metrics.ended(request)
        del self._choices[request]

    def _report(self, request: Request) -> None:
        choice = self._choices[request]
        job, sent = choice.job, choice.tokens_sent
        if request.done:
            self._end(request)
        if isinstance(request.error, ArgumentError):  # its grammar is at fault
            job.deliver(api_error(request.error))
        elif request.error:
            message = f"the step failed: {first_line(request.error)}"
            logging.getLogger("uvicorn.error").error("%a", message)
            job.deliver(ApiError(500, message))
        elif (tokens := request.tokens[request.prompt_length + sent :]) or request.done:
            if tokens and not sent:
                self.metrics.first_token.observe(time.monotonic() - job.arrived)
            choice.tokens_sent += len(tokens)
            answer = request.stream.take() if request.stream else Answer()
            logprobs, request.logprobs = request.logprobs, []
            job.deliver(ChoiceOutput(choice.index, answer, tokens, logprobs, request.finish_reason))
