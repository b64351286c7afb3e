"""What the server keeps for one open page: its chat, and the work that it has started."""

import threading
from contextlib import closing, suppress
from typing import NamedTuple

import gradio as gr

from runtime import IngotError, Reply
from runtime.engine.conversation import Conversation
from runtime.system.child import Progress
from ui.chat import saved, status
from ui.chat.models import ModelChoice, ModelPool
from ui.chat.session import ChatSession
from ui.web import markup
from ui.web.jobs import JobRunner, PageJob

TURNS_AT_ONCE = 30  # A page with hundreds of them falls behind a reply.
_LONGEST_MESSAGE = 1_000_000  # Characters.


def check_message(text: str) -> None:
    if not text.strip():
        raise IngotError("The message is empty. Write something for the model to answer.")
    if len(text) > _LONGEST_MESSAGE:
        raise IngotError(f"The message has {len(text):,} characters. Send at most {_LONGEST_MESSAGE:,}.")


class ChatPhase(NamedTuple):
    """How far a page's chat has got, apart from the text of a reply in progress."""

    job: PageJob | None
    is_busy: bool
    accepted: PageJob | None


class PageState:
    """One open page's chat and jobs. Only the jobs of `chatting` change the chat, so no two threads do."""

    def __init__(self, models: ModelPool) -> None:
        self.chat = ChatSession(models)
        self.chatting, self.comparing, self.building = JobRunner(), JobRunner(), JobRunner()
        self.editing: int | None = None  # The turn that the next message replaces.
        self.accepted: PageJob | None = None  # The last job whose message became a turn.
        self.shown = TURNS_AT_ONCE
        self.tints = False  # Whether replies mark their accepted draft tokens.
        self._timer = status.ReplyTimer()  # Of the last reply.
        self._is_new = True
        self._recovering = threading.Lock()

    def recover(self, snapshot: str) -> None:
        """Restore, once, the page's own copy of the chat, which outlasts a reload, a lost connection and the server."""
        with self._recovering, suppress(IngotError):
            if self._is_new:
                self._is_new = False
                self.chat.restore(saved.SavedChat.from_json(snapshot, "The page"))

    def phase(self) -> ChatPhase:
        job = self.chatting.job
        return ChatPhase(job, bool(job and job.is_running), self.accepted)

    def follow(self, job: PageJob, reply: Reply) -> None:
        """Read the reply to a message that has become a turn, until it ends or the job is stopped."""
        with closing(reply):
            self._timer = timer = status.ReplyTimer()
            self.accepted = job
            self.editing = None
            if reply.notice:
                job.warnings.append(reply.notice)
            for _ in timer.pieces(reply):
                job.raise_if_stopped()

    def load(self, job: PageJob, choice: ModelChoice, reload: bool = False) -> Conversation:
        job.report(Progress(f"Loading {choice.model}"))
        conversation = self.chat.ensure_loaded(choice, job.report, reload)
        job.activity = Progress()
        return conversation

    def leave(self) -> None:
        self.building.stop()
        self.comparing.stop()
        self.chatting.start(lambda _: self.chat.release())

    def bubbles(self) -> list[dict[str, str]]:
        """Return the turns that are shown, as Gradio's chat messages."""
        conversation, job, editing = self.chat.conversation, self.accepted, self.editing
        kept = conversation.kept() if conversation else []  # The share of each message that is still in the cache.
        tints = conversation.drafted() if conversation and self.tints else []
        texts = [text for turn in self.chat.turns for text in turn]
        thoughts, reply = self.chat.thoughts, conversation and conversation.reply
        is_replying = job and job.is_running
        hidden = max(0, len(texts) // 2 - self.shown)
        earlier = markup.button(f"Show earlier turns ({hidden:,})", "earlier")
        messages = [{"role": "assistant", "content": earlier}] if hidden else []
        for number, text in enumerate(texts[2 * hidden :], 2 * hidden):
            mark = status.eviction_label(kept[number]) if number < len(kept) else ""
            if editing is not None and number >= 2 * editing:
                mark = "to be replaced"
            spans = tuple(tints[number // 2]) if number % 2 and number // 2 < len(tints) else ()
            thought = thoughts.get(number // 2, "") if number % 2 else ""
            if is_replying and number == len(texts) - 1:
                content = markup.bubble(number, text or "…", mark, spans, thought, bool(reply and reply.is_thinking))
            else:
                content = markup.finished_bubble(number, text, mark, spans, thought)
            messages.append({"role": ("user", "assistant")[number % 2], "content": content})
        return messages

    def status(self) -> str:
        job = self.chatting.job
        parts = []
        if self.editing is not None:
            text = f"Editing message {self.editing + 1}. Sending replaces it and all after it."
            parts.append(f'<div class="editing">{markup.note(text)}{markup.button("Cancel", "cancel")}</div>')
        parts.append(markup.progress(job))
        if conversation := self.chat.conversation:
            speed = status.speed(conversation.reply, self._timer) if conversation.reply else ""
            if job and job.was_stopped:
                speed = ", ".join(filter(None, ["stopped", speed]))
            gauge = markup.gauge(status.CacheUsage.of(conversation))
            parts.append(f'<div class="meters">{gauge}{markup.note(speed)}</div>')
        return "".join(parts)

    def label(self) -> str:
        if label := self.chat.label:
            return markup.note(f"Loaded: {label}")
        return markup.note("Not loaded yet. The first message downloads and builds the model if need be.")


class PageStates:
    """The state of each open page, by Gradio's session hash."""

    def __init__(self, models: ModelPool) -> None:
        self.models = models
        self._open: dict[str | None, PageState] = {}

    def of(self, request: gr.Request) -> PageState:
        return self._open.setdefault(request.session_hash, PageState(self.models))

    def leave(self, request: gr.Request) -> None:
        if state := self._open.pop(request.session_hash, None):
            state.leave()
