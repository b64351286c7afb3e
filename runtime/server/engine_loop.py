"""The thread that steps the scheduler for all requests, and hands each step's events to the event loop."""

import asyncio
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from queue import SimpleQueue

from runtime.scheduler.scheduler import Scheduler
from runtime.server.budget import Reservation
from runtime.server.choice import Choice, TextChoice
from runtime.server.errors import SHUTTING_DOWN, ApiError
from runtime.server.metrics import EngineMetrics
from runtime.server.protocol import MAX_CHOICES, Event, Started
from runtime.server.service import MAX_SILENCE_SECONDS, EventBatches

_WAKE = "wake"  # In the inbox: a job has room for more events, or has been aborted.


@dataclass(eq=False)
class Job:
    """A `RequestGroup` while it is generated."""

    choices: Sequence[Choice]
    stream: bool
    reservation: Reservation
    arrival_time: float
    # The event loop's side: the events that nobody has taken yet, and how the job ended.
    ready: list[Event] = field(default_factory=list)
    has_update: asyncio.Event = field(default_factory=asyncio.Event)
    has_ended: bool = False
    error: ApiError | None = None
    consumed: int = 0
    is_aborted: bool = False
    # The engine thread's side.
    active: range = range(0)  # The choices that the scheduler has been given last.
    produced: int = 0
    has_tokens: bool = False

    @property
    def is_backed_up(self) -> bool:
        """Whether its client is behind. Its tokens are then left with the scheduler, which pauses its replies."""
        return not self.is_aborted and self.produced - self.consumed > 32 + 4 * len(self.choices)

    def update(self, events: list[Event], has_ended: bool, error: ApiError | None) -> None:
        if not self.has_ended:
            self.ready += events
            self.has_ended, self.error = has_ended, error
            self.has_update.set()


_Update = tuple[list[Event], bool, ApiError | None]  # The arguments of `Job.update`.


class EngineLoop:
    """Runs jobs on a thread of its own. Its public methods are for the event loop's thread."""

    def __init__(self, scheduler: Scheduler, metrics: EngineMetrics) -> None:
        self._scheduler, self._metrics = scheduler, metrics
        self._is_stopping = False
        self.busy_since: float | None = None  # When the present step began, by `time.monotonic`.
        self._open: set[Job] = set()
        self._inbox = SimpleQueue[Job | str | None]()

    @contextmanager
    def running(self) -> Iterator[None]:
        thread = threading.Thread(target=self._run, args=[asyncio.get_running_loop()], name="steps")
        thread.start()
        try:
            yield
        finally:
            self._inbox.put(None)
            thread.join()

    async def generate(self, job: Job, started: Started) -> EventBatches:
        """Submit the job and yield its events, as `Service.generate` does. Closing this aborts it within a step."""
        self._open.add(job)
        self._inbox.put(job)
        if self._is_stopping:
            self.abort_all()
        try:
            yield [started]
            while job.ready or not job.has_ended:
                with suppress(TimeoutError):
                    async with asyncio.timeout(MAX_SILENCE_SECONDS):
                        await job.has_update.wait()
                job.has_update.clear()
                events, job.ready = job.ready, []
                yield events
                job.consumed += len(events)
                self._inbox.put(_WAKE)
            if job.error:
                raise job.error
        finally:
            self._open.remove(job)
            job.is_aborted = True
            for choice in job.choices:
                choice.scheduled.is_finished = True
            self._inbox.put(_WAKE)

    def abort_all(self) -> None:
        self._is_stopping = True
        for job in self._open:
            job.update([], True, ApiError(SHUTTING_DOWN, status=503))

    def _run(self, loop: asyncio.AbstractEventLoop) -> None:
        jobs: list[Job] = []
        while (arrivals := self._wait_for_work(jobs)) is not None:
            jobs += arrivals
            self.busy_since = time.monotonic()
            try:
                for job in jobs:
                    self._submit_next(job)
                self._scheduler.step(expects_more=True)
                updates = {job: self._collect(job) for job in jobs}
            except Exception as error:
                updates = {job: ([], True, ApiError.of(error, 500)) for job in jobs}
            self.busy_since = None
            jobs = [job for job, (_, has_ended, _) in updates.items() if not (has_ended or job.is_aborted)]
            if updates := {job: update for job, update in updates.items() if any(update)}:
                loop.call_soon_threadsafe(_deliver, updates)

    def _submit_next(self, job: Job) -> None:
        """Submit a job's choices. Many inputs to embed go a part at a time, as each step looks at all that wait."""
        if job.active.stop < len(job.choices) and all(job.choices[index].is_finished for index in job.active):
            job.active = range(job.active.stop, min(job.active.stop + MAX_CHOICES, len(job.choices)))
            self._scheduler.submit([job.choices[index].scheduled for index in job.active])

    def _wait_for_work(self, jobs: list[Job]) -> list[Job] | None:
        """Wait until some job can go on, and return the new ones. None means that the server is stopping."""
        arrivals: list[Job] = []
        while not self._inbox.empty() or (not arrivals and all(job.is_backed_up for job in jobs)):
            if (item := self._inbox.get()) is None:
                return None
            if isinstance(item, Job):
                arrivals.append(item)
        return arrivals

    def _collect(self, job: Job) -> _Update:
        """Turn the tokens that the job has been given into events."""
        metrics, events = self._metrics, list[Event]()
        if job.is_backed_up:
            return events, False, None
        try:
            for index in job.active:
                while (choice := job.choices[index]).has_output:
                    job.reservation.add(choice.token_bytes)
                    events += choice.next_events(index, job.stream)
                    metrics.generated_tokens.inc(isinstance(choice, TextChoice))
                    if not job.has_tokens:
                        job.has_tokens = True
                        metrics.first_token.observe(time.monotonic() - job.arrival_time)
        except Exception as error:
            return events, True, ApiError.of(error, 500)
        job.produced += len(events)
        has_ended = all(choice.is_finished for choice in reversed(job.choices))
        if has_ended:
            metrics.prompt_tokens.inc(sum(choice.usage().prompt_tokens for choice in job.choices))
            metrics.cached_tokens.inc(sum(choice.usage().cached_tokens for choice in job.choices))
            metrics.duration.observe(time.monotonic() - job.arrival_time)
        return events, has_ended, None


def _deliver(updates: dict[Job, _Update]) -> None:
    for job, update in updates.items():
        job.update(*update)
