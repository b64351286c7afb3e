"""One person's chat, in a terminal or a browser. It can move between models, and to and from a file."""

import threading
from collections.abc import Callable
from pathlib import Path

from runtime import IngotError
from runtime.engine.conversation import Conversation, Thoughts
from ui.chat import saved
from ui.chat.models import ModelChoice, ModelPool


def parse_system_prompt(typed: str) -> str | None:
    """Parse a typed system prompt. None stands for the model's own, and "" for none at all."""
    return {"": None, "default": None, "none": ""}.get(typed.strip(), typed.strip())


def system_prompt_text(system: str | None) -> str:
    return "" if system is None else system or "none"


class ChatSession:
    def __init__(self, models: ModelPool) -> None:
        self.models = models
        self.choice = models.first
        self.system: str | None = None
        self.conversation: Conversation | None = None  # While a model is loaded for it.
        self._turns: list[tuple[str, str]] = []  # While none is.
        self._thoughts: Thoughts = {}
        self.page: dict[str, str] = {}  # What the browser keeps with the chat.
        self.in_use = threading.RLock()  # Where there are threads, one holds it to load a model or to reply.
        models.users.add(self)
        self.file: Path | None = None  # The one that it was opened from or last saved to,
        self._on_disk: saved.SavedChat | None = None  # and what that held at the time.
        self._lock = threading.Lock()  # One thread may save while another opens or clears the chat.

    @property
    def turns(self) -> list[tuple[str, str]]:
        conversation = self.conversation
        return conversation.turns if conversation else self._turns

    @property
    def thoughts(self) -> Thoughts:
        conversation = self.conversation
        return conversation.thoughts if conversation else self._thoughts

    @property
    def contents(self) -> saved.SavedChat:
        return saved.SavedChat(self.system, self.turns, self.choice.model, self.thoughts, self.page)

    @property
    def label(self) -> str:
        """The name of the model that answers, or "" while no model is loaded."""
        if not (conversation := self.conversation):
            return ""
        tenant = self.models.named_tenant
        is_absent = tenant and not conversation.engine.tenants
        return conversation.label + (f", without {tenant}, which is a fine-tune of another model" if is_absent else "")

    def ensure_loaded(
        self,
        choice: ModelChoice | None = None,
        build: Callable[[ModelChoice], Path] | None = None,
        reload: bool = False,
    ) -> Conversation:
        """Return the conversation on this model, which is built and loaded if need be.

        With `reload` or another choice, the model is as its files are now. On failure the last one stays loaded.
        """
        models = self.models
        if choice and (reload or choice != self.choice):
            choice = models.resolve(choice)
        choice = choice or self.choice
        engine = None
        if choice == self.choice and not reload:
            engine = self.conversation.engine if self.conversation else models.loaded(choice)
        if not engine:
            folder = build(choice) if build else models.build(choice, None)
            try:
                engine = models.load(choice, folder)
            except IngotError:
                self.resume(self.choice)  # It may have been unloaded to make room.
                raise
        if not (self.conversation and self.conversation.engine is engine):
            self.release()
            self.conversation = Conversation(engine, None, self._turns, models.tenant(engine), self._thoughts)
        self.choice = choice
        self.conversation.system = self.system
        return self.conversation

    def resume(self, choice: ModelChoice) -> None:
        """Take this model if it is loaded already, and the chat has none."""
        if not self.conversation and self.models.loaded(choice):
            self.choice = choice
            self.ensure_loaded()

    def release_if_idle(self) -> None:
        if self.in_use.acquire(blocking=False):
            try:
                self.release()
            finally:
                self.in_use.release()

    def release(self) -> None:
        """Let go of the model. The turns stay."""
        if self.conversation:
            self.conversation.close()
            self._turns, self._thoughts = self.conversation.turns, self.conversation.thoughts
            self.conversation = None

    def clear(self) -> None:
        self.restore(saved.SavedChat(self.system, []))

    def restore(self, contents: saved.SavedChat, file: Path | None = None) -> None:
        with self._lock:
            self.system, self._turns, self._thoughts = contents.system, contents.turns, contents.thoughts
            self.file, self._on_disk, self.page = file, contents, contents.page
            if self.conversation:
                self.conversation.restore(contents.turns, contents.thoughts)
                self.conversation.close()

    def open(self, file: Path) -> None:
        self.restore(saved.read(file), file)

    def save(self, file: Path | None = None) -> tuple[Path, str]:
        """Save the chat, by default where it was last saved or else under its first words.

        It replaces only its own file, and only if nobody else has written to that since.
        Return the file, and why that is not the one that was asked for, if it is not.
        """
        with self._lock:
            contents = self.contents
            wanted = file or self.file or saved.path_for(contents.turns[0][0])
            is_own = wanted == self.file
            written = saved.write(contents, wanted, replaces=self._on_disk if is_own else None)
            self.file, self._on_disk = written, contents
        if written == wanted:
            return written, ""
        cause = "has been changed from elsewhere" if is_own else "is another chat's name"
        return written, f"“{wanted.stem}” {cause}, so both are kept."
