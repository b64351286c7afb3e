"""A chat that the app has open: its turns, its unsent message, its settings and its reply in progress.

This is the only copy of them. Pages show it, and it writes itself to its file.
"""

import re
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from runtime import IngotError
from runtime.engine.conversation import Conversation
from runtime.system.child import Progress
from runtime.system.digests import file_state
from ui.chat import saved, status
from ui.chat.models import ModelChoice, ModelPool
from ui.chat.session import ChatSession, parse_system_prompt, system_prompt_text
from ui.web import messages, settings
from ui.web.jobs import Builds, Job
from ui.web.memory import Memory
from ui.web.messages import Attachment

DRAFT = "Draft"  # The name of a chat that has only an unsent message.


class _Sent(NamedTuple):
    """A message that waits for its model."""

    message: str
    turn: int | None  # That it is to replace.


class OpenChat:
    def __init__(self, models: ModelPool, builds: Builds, memory: Memory, choice: ModelChoice) -> None:
        self.id = secrets.token_hex(16)
        self.session = ChatSession(models)
        self.choice: ModelChoice  # What is picked. The session has what was last loaded.
        self.is_fixed: bool  # Whether the model decides the device and the weights.
        self.settings = settings.among(memory.settings)
        self.typed_system = ""
        self.draft = ""  # The unsent message.
        self.editing: int | None = None  # The turn that is being changed,
        self.edited = ""  # and its new message.
        self.sending: _Sent | None = None
        self.is_temporary = self.is_deleted = False
        self.job: Job | None = None
        self.timer = status.ReplyTimer()  # Of the last reply.
        self.file_warning = self.file_remark = ""  # Why it is not saved, and why it has another name.
        self.seen_at = time.monotonic()
        self._models, self._builds, self._memory = models, builds, memory
        self._kept: saved.SavedChat | None = None  # What was last read or written,
        self._file_state: object = None  # and the file's state then.
        self._lock = threading.RLock()
        self._choose(choice)
        self.set_system(memory.settings.get("system", ""))

    @property
    def name(self) -> str:
        file = self.session.file
        return file.stem if file else ""

    @property
    def is_busy(self) -> bool:
        return bool(self.job and self.job.is_running)

    @property
    def is_empty(self) -> bool:
        return not (self.session.turns or self.draft or self.sending)

    @property
    def is_kept(self) -> bool:
        """Whether it could be closed and nothing lost."""
        with self._lock:
            return self.is_empty or (not self.is_temporary and self._contents() == self._kept)

    def read(self, file: Path) -> None:
        with self._lock:
            state, contents = file_state(file) if file.exists() else None, saved.read(file)
            self.session.restore(contents, file)
            self.typed_system, self.draft = system_prompt_text(contents.system), contents.page.get("draft", "")
            if contents.page:  # Else the terminal or an older Ingot saved it.
                self.settings = settings.among(contents.page)
            turn = contents.page.get("editing", "")
            self.edit(int(turn) if turn.isdecimal() and len(turn) < 10 else None)
            self.edited = contents.page.get("edited", self.edited)
            self._kept, self._file_state = self._contents(), state

    def refresh(self) -> None:
        """Follow its file if another program has changed that, and take its model if that is loaded."""
        self.seen_at = time.monotonic()
        if self.is_busy:
            return
        with self._lock, self.session.in_use, suppress(IngotError, OSError):
            self.session.resume(self.choice)
            if (file := self.session.file) and file_state(file) != self._file_state and self.is_kept:
                self.read(file)

    def keep(self) -> None:
        """Bring its file up to date."""
        with self._lock:
            if self.is_deleted or (contents := self._contents()) == self._kept:
                return
            try:
                if self.is_temporary or not (contents.turns or contents.page["draft"]):
                    self._remove_draft_file()
                    return
                self._write(contents)
            except (IngotError, OSError) as error:
                self.file_warning = f"This chat is not saved. {error}"

    def rename(self, name: str, may_number: bool = False) -> None:
        with self._lock:
            if file := self.session.file:
                was_ours = file_state(file) == self._file_state
                self.session.file = saved.rename(file, name, may_number)
                self._file_state = file_state(self.session.file) if was_ours else None

    def close(self, deletes: bool = False) -> None:
        with self._lock:
            if deletes and self.session.file:
                self.session.file.unlink(missing_ok=True)
            self.is_deleted = True
        self.stop()
        self.session.release_if_idle()

    def set_system(self, typed: str) -> None:
        self.typed_system, self.session.system = typed, parse_system_prompt(typed)

    def pick(self, **change: str) -> None:
        """Change the model, the device or the quantization, for Load or the next message."""
        self._choose(self._models.changed(self.choice, **change))
        if self.is_fixed:
            self.choice = self._models.resolve(self.choice)

    def _choose(self, choice: ModelChoice) -> None:
        self.choice, self.is_fixed = choice, False
        with suppress(IngotError):  # A load tells what is wrong.
            self.is_fixed = bool(self._models.fixed_build(choice.model))

    @property
    def composed(self) -> tuple[list[Attachment], str]:
        """The files and the text in the page's box."""
        return messages.split(self.draft if self.editing is None else self.edited)

    def type(self, field: str, text: str, was: str) -> None:
        """Set the text of the draft or of the edited message. `was` is what the page had before.

        A refused message may have come back in front of that meanwhile, and it stays.
        """
        with self._lock:
            files, held = messages.split(getattr(self, field))
            if held not in (was, text) and held.endswith(was):
                text = held.removesuffix(was) + "\n\n" * (not was) + text
            setattr(self, field, messages.join(files, text))

    def change_files(self, change: Callable[[list[Attachment]], list[Attachment]]) -> None:
        with self._lock:
            files, text = self.composed
            message = messages.join(change(files), text)
            if len(message) > messages.LONGEST:
                raise IngotError(f"With that file the message is over {messages.LONGEST:,} characters. Attach a part.")
            setattr(self, "draft" if self.editing is None else "edited", message)

    def edit(self, turn: int | None) -> None:
        """Begin to change a turn's message, or with None, give that up. The draft is not touched."""
        with self._lock:
            turns = self.session.turns
            if self.sending and self.sending.turn is not None:  # The turns are about to change.
                return
            self.editing = turn if turn in range(len(turns)) else None
            self.edited = "" if self.editing is None else turns[self.editing][0]

    def send(self) -> None:
        """Answer the message in the box. If it does not become a turn, it comes back."""
        with self._lock:
            if self.is_busy:
                raise IngotError("The model is still answering. Wait for it, or press Stop.")
            self.sending = sent = _Sent(self.draft if self.editing is None else self.edited, self.editing)
            self.draft, self.file_remark = "" if sent.turn is None else self.draft, ""
            self.editing, self.edited = None, ""
            self._start(lambda job: self._answer(job, *sent))

    def retry(self) -> None:
        if not self.is_busy and (turns := self.session.turns):
            self._start(lambda job: self._answer(job, turns[-1][0], len(turns) - 1))

    def load(self) -> None:
        if not self.is_busy:
            self._start(lambda job: self._load(job, reload=True))

    def stop(self) -> None:
        if self.job:
            self.job.stop()

    def _start(self, work: Callable[[Job], object]) -> None:
        def guarded(job: Job) -> None:
            try:
                with self.session.in_use:
                    work(job)
            finally:
                with self._lock:
                    (self.draft, self.editing, self.edited), self.sending = self._unsent(), None
                    self.keep()

        self.job = Job(guarded, settings.LABELS)

    def _load(self, job: Job, reload: bool = False) -> Conversation:
        session, choice = self.session, self.choice

        def build(resolved: ModelChoice) -> Path:
            job.activity = Progress(f"Waiting for {resolved.model}")
            folder = self._builds.build_for(job, resolved.model, lambda watch: self._models.build(resolved, watch))
            job.activity = Progress(f"Loading {resolved.model}")
            return folder

        try:
            conversation = session.ensure_loaded(choice, build, reload)
        except Exception:
            if session.conversation and self.choice == choice:  # The next message goes to the model that works.
                self._choose(session.choice)
            raise
        self.choice = session.choice if self.choice == choice else self.choice
        self._memory.add_recent(session.choice.model)
        job.activity = Progress()
        return conversation

    def _answer(self, job: Job, message: str, turn: int | None) -> None:
        messages.check(message)
        options = settings.reply_options(self.settings)
        with closing(self._load(job).say(message, turn=turn, **options)) as reply:
            with self._lock:
                self.timer, self.sending = status.ReplyTimer(), None
                self.keep()
            if reply.notice:
                job.warn(reply.notice)
            for _ in self.timer.pieces(reply):
                job.raise_if_stopped()

    def _unsent(self) -> tuple[str, int | None, str]:
        """Return the draft and any edit, as they will be if the message that waits is refused."""
        if not (sent := self.sending):
            return self.draft, self.editing, self.edited
        if sent.turn is None:
            return messages.merge(sent.message, self.draft), self.editing, self.edited
        return self.draft, sent.turn, sent.message

    def _contents(self) -> saved.SavedChat:
        """Return what its file should hold. The model is left out, as a change of that alone is not worth a write."""
        draft, editing, edited = self._unsent()
        page = (
            self.settings | {"draft": draft} | ({} if editing is None else {"editing": str(editing), "edited": edited})
        )
        return replace(self.session.contents, model=None, page=page)

    def _write(self, contents: saved.SavedChat) -> None:
        """Save it. Its first message names it, unless the user has."""
        session, first = self.session, contents.turns[0][0] if contents.turns else ""
        files, typed = messages.split(first)
        title = typed.strip() or (files[0].name if files else DRAFT)
        session.page, had_file = contents.page, bool(session.file)
        file, remark = session.save(session.file or saved.path_for(title))
        if first and not (self._kept and self._kept.turns) and re.fullmatch(rf"{DRAFT}( \(\d+\))?", file.stem):
            self.rename(title, may_number=True)
        self._kept, self._file_state = contents, file_state(session.file or file)
        self.file_warning, self.file_remark = "", (remark if had_file else "") or self.file_remark

    def _remove_draft_file(self) -> None:
        """Remove a file that only ever held an unsent message, unless another program has written to it."""
        file = self.session.file
        if file and self._kept and self._kept.page["draft"] and not self._kept.turns:
            if file.exists() and file_state(file) == self._file_state:
                file.unlink()
            self.session.file = self._kept = None
