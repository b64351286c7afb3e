"""What the server keeps for one open page: its chat, and the work that it has started."""

import threading
from contextlib import closing, suppress
from typing import Any, NamedTuple

import gradio as gr

from runtime import IngotError, Sampling
from runtime.engine.conversation import Conversation
from ui.chat import saved, status
from ui.chat.models import Choice, Models
from ui.chat.session import Chat
from ui.web import markup
from ui.web.jobs import Job, Worker

TURNS_AT_ONCE = 30  # A page with hundreds of them falls behind a reply.
_LONGEST_MESSAGE = 1_000_000  # Characters.


def check_message(question: str) -> None:
    if not question.strip():
        raise IngotError("The message is empty. Write something for the model to answer.")
    if len(question) > _LONGEST_MESSAGE:
        raise IngotError(f"The message has {len(question):,} characters. Send at most {_LONGEST_MESSAGE:,}.")


class Stage(NamedTuple):
    """How far a page's chat has got, apart from the text of a reply in progress."""

    job: Job | None
    is_busy: bool
    accepted: Job | None


class Visit:
    """Only the jobs of `chatting` change the chat, so no two threads do."""

    def __init__(self, models: Models) -> None:
        self.chat = Chat(models)
        self.chatting, self.comparing, self.building = Worker(), Worker(), Worker()
        self.editing: int | None = None  # The turn that the next message replaces.
        self.accepted: Job | None = None  # The last job whose message became a turn.
        self.shown = TURNS_AT_ONCE
        self.tints = False  # Whether replies show which tokens were guessed.
        self._stopwatch = status.Stopwatch()  # Of the last reply.
        self._is_new, self._recovering = True, threading.Lock()

    def recover(self, snapshot: str) -> None:
        """The page has its own copy of the chat, which outlasts a reload, a lost connection and the server itself."""
        with self._recovering, suppress(IngotError):
            if self._is_new:
                self._is_new = False
                self.chat.restore(saved.SavedChat.from_json(snapshot, "The page"))

    def stage(self) -> Stage:
        job = self.chatting.job
        return Stage(job, bool(job and job.is_running), self.accepted)

    def say(
        self,
        job: Job,
        question: str,
        turn: int | None,
        choice: Choice,
        system: str,
        settings: dict[str, Any],
        max_tokens: int | None,
    ) -> None:
        check_message(question)
        self.chat.take_system_field(system)
        sampling = Sampling(**settings)
        conversation = self.load(job, choice)
        with closing(conversation.say(question, sampling, turn=turn, max_tokens=max_tokens)) as reply:
            self._stopwatch = stopwatch = status.Stopwatch()
            self.accepted, self.editing = job, None
            job.warnings += filter(None, [reply.notice])
            for _ in stopwatch.pieces(reply):
                job.report()

    def load(self, job: Job, choice: Choice, afresh: bool = False) -> Conversation:
        job.report(f"Loading {choice.model}")
        conversation = self.chat.ready(choice, job.report, afresh)
        job.activity = ""
        return conversation

    def leave(self) -> None:
        self.building.stop()
        self.comparing.stop()
        self.chatting.start(lambda _: self.chat.release())

    def bubbles(self) -> list[dict[str, str]]:
        conversation, job = self.chat.conversation, self.accepted
        kept = conversation.kept() if conversation else []
        tints = conversation.drafted() if conversation and self.tints else []
        return markup.bubbles(self.chat.turns, kept, tints, self.shown, bool(job and job.is_running), self.editing)

    def status(self) -> str:
        chat, job, parts = self.chat, self.chatting.job, []
        if self.editing is not None:
            text = f"Editing message {self.editing + 1}. Sending replaces it and all after it."
            parts.append(f'<div class="editing">{markup.note(text)}{markup.button("Cancel", "cancel")}</div>')
        parts.append(markup.progress(job))
        if conversation := chat.conversation:
            speed = status.speed(reply, self._stopwatch) if (reply := conversation.reply) else ""
            if job and job.was_stopped:
                speed = ", ".join(filter(None, ["stopped", speed]))
            parts.append(f'<div class="meters">{markup.gauge(status.Gauge.of(conversation))}{markup.note(speed)}</div>')
        return "".join(parts)

    def label(self) -> str:
        if label := self.chat.label:
            return markup.note(f"Loaded: {label}")
        return markup.note("Not loaded yet. The first message downloads and builds the model if need be.")


class Visits:
    """By Gradio's name for a page."""

    def __init__(self, models: Models) -> None:
        self.models = models
        self._open: dict[str | None, Visit] = {}

    def of(self, request: gr.Request) -> Visit:
        return self._open.setdefault(request.session_hash, Visit(self.models))

    def leave(self, request: gr.Request) -> None:
        if visit := self._open.pop(request.session_hash, None):
            visit.leave()
