"""The thread that steps the scheduler for all requests, and hands what each step gave to the event loop."""

import asyncio
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from queue import SimpleQueue

from runtime.scheduler.scheduler import Scheduler
from runtime.server.answer import Answer, Json
from runtime.server.budget import Hold
from runtime.server.errors import SHUTTING_DOWN, Refusal
from runtime.server.fields import MOST_CHOICES
from runtime.server.metrics import Metrics

Event = Json | Refusal | None  # A part of a stream, or an ending: a failure, or None.


_WAKE = "wake"  # In the inbox: a job has room for more, or has been abandoned.


@dataclass(eq=False)
class Job:
    answer: Answer
    hold: Hold
    arrived: float
    events: asyncio.Queue[Event] = field(default_factory=asyncio.Queue)
    made: int = 0  # Counts of events. The steps' thread writes this one,
    sent: int = 0  # and the event loop this.
    has_tokens: bool = False
    is_abandoned: bool = False

    @property
    def is_backed_up(self) -> bool:
        """Whether its client is behind. Its tokens are then left with the scheduler, which pauses its replies."""
        return not self.is_abandoned and self.made - self.sent > 32 + 4 * len(self.answer.choices)


class Driver:
    """Its methods are for the event loop's thread."""

    def __init__(self, scheduler: Scheduler, metrics: Metrics, most_replies: int) -> None:
        self._scheduler, self._metrics, self._most_replies = scheduler, metrics, most_replies
        self._replies, self._is_stopping = 0, False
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

    @contextmanager
    def seats(self, count: int) -> Iterator[None]:
        if count > (most := min(MOST_CHOICES, self._most_replies)):
            raise Refusal(f"The request asks for {count} choices, but may have {most}. Lower n, or split it.", "n")
        if self._replies + count > self._most_replies:
            message = f"The queue is full, with {self._replies} replies. Try again soon, or raise --queue."
            raise Refusal(message, status=429, code="rate_limit_exceeded")
        self._replies += count
        try:
            yield
        finally:
            self._replies -= count

    @contextmanager
    def work_on(self, answer: Answer, hold: Hold, arrived: float) -> Iterator[Job]:
        """Leaving the block ends the work within a step."""
        self._open.add(job := Job(answer, hold, arrived))
        self._inbox.put(job)
        if self._is_stopping:
            self.cut_off()
        try:
            yield job
        finally:
            self._open.remove(job)
            job.is_abandoned = True
            answer.close()
            self._inbox.put(_WAKE)

    def note_sent(self, job: Job, count: int) -> None:
        """So many more of the job's events have gone to its client."""
        job.sent += count
        self._inbox.put(_WAKE)

    def cut_off(self) -> None:
        """Ends every request with an error, those that are still to come included."""
        self._is_stopping = True
        for job in self._open:
            job.events.put_nowait(Refusal(SHUTTING_DOWN, status=503))

    def _run(self, loop: asyncio.AbstractEventLoop) -> None:
        jobs: list[Job] = []
        while (arrivals := self._arrivals(jobs)) is not None:
            jobs += arrivals
            try:
                for job in arrivals:
                    self._scheduler.submit([each.reply.request for each in job.answer.choices])
                self._scheduler.step(expects_more=True)
                news = [(job, self._news(job)) for job in jobs]
            except Exception as error:
                news = [(job, [Refusal.of(error, 500)]) for job in jobs]
            jobs = [job for job, events in news if not (job.is_abandoned or (events and is_ending(events[-1])))]
            if news := [(job, events) for job, events in news if events]:
                loop.call_soon_threadsafe(_deliver, news)

    def _arrivals(self, jobs: list[Job]) -> list[Job] | None:
        """Wait until there is work to do, and return the new jobs. None means that the server is stopping."""
        arrivals: list[Job] = []
        while not self._inbox.empty() or (not arrivals and all(each.is_backed_up for each in jobs)):
            if (item := self._inbox.get()) is None:
                return None
            if isinstance(item, Job):
                arrivals.append(item)
        return arrivals

    def _news(self, job: Job) -> list[Event]:
        if job.is_backed_up:
            return []
        answer, metrics, events = job.answer, self._metrics, list[Event]()
        try:
            for choice in answer.choices:
                while choice.reply.has_news:
                    job.hold.add(answer.token_bytes)
                    parts = choice.parts(choice.reply.next_piece())
                    events += parts if answer.is_streamed else []
                    metrics.generated_tokens.inc()
                    if not job.has_tokens:
                        job.has_tokens = True
                        metrics.first_token.observe(time.monotonic() - job.arrived)
        except Exception as error:
            return [*events, Refusal.of(error, 500)]
        job.made += len(events)
        if not answer.is_finished:
            return events
        metrics.prompt_tokens.inc(sum(each.prompt_tokens for each in answer.firsts))
        metrics.cached_tokens.inc(sum(each.cached_tokens for each in answer.firsts))
        metrics.duration.observe(time.monotonic() - job.arrived)
        return [*events, None]


def is_ending(event: Event) -> bool:
    return event is None or isinstance(event, Refusal)


def _deliver(news: list[tuple[Job, list[Event]]]) -> None:
    for job, events in news:
        for event in events:
            job.events.put_nowait(event)
