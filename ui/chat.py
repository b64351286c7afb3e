"""One person's chat, in a terminal or a browser. It can move between models, and to and from a file."""

from pathlib import Path

from runtime import IngotError
from runtime.child import Watcher
from runtime.conversation import Conversation
from ui import saved
from ui.models import Choice, Models


def system_prompt(typed: str) -> str | None:
    """None is the model's own, and "" is none at all."""
    return {"": None, "default": None, "none": ""}.get(typed.strip(), typed.strip())


def spelled(system: str | None) -> str:
    return "" if system is None else system or "none"


class Chat:
    def __init__(self, models: Models) -> None:
        self.models, self.choice = models, models.first
        self.system: str | None = None
        self.conversation: Conversation | None = None  # While a model is loaded for it.
        self.file: Path | None = None  # The one that saving may replace.
        self._turns: list[tuple[str, str]] = []  # While none is.

    @property
    def turns(self) -> list[tuple[str, str]]:
        conversation = self.conversation
        return conversation.turns if conversation else self._turns

    @property
    def contents(self) -> saved.SavedChat:
        return saved.SavedChat(self.system, self.turns, self.choice.model)

    def ready(self, choice: Choice | None = None, watch: Watcher | None = None) -> Conversation:
        """The conversation on this model, which is built and loaded if need be. On failure the last choice stands."""
        choice = self.models.settle(choice) if choice and choice != self.choice else self.choice
        if not self.conversation or choice != self.choice:
            if not (engine := self.models.loaded(choice)):
                folder = self.models.build(choice, watch)
                self.release()
                engine = self.models.load(choice, folder)
            self.release()
            self.choice, self.conversation = choice, Conversation(engine, None, self._turns, self.models.tenant(engine))
        self.conversation.system = self.system
        return self.conversation

    def release(self) -> None:
        """Let go of the model. The turns stay."""
        if self.conversation:
            self.conversation.close()
            self._turns, self.conversation = self.conversation.turns, None

    def clear(self) -> None:
        self.restore(saved.SavedChat(self.system, []))

    def restore(self, contents: saved.SavedChat, file: Path | None = None) -> None:
        self.system, self._turns, self.file = contents.system, contents.turns, file
        if self.conversation:
            self.conversation.restore(contents.turns)
            self.conversation.close()

    def open(self, file: Path) -> None:
        self.restore(saved.read(file), file)

    def save(self, file: Path | None = None) -> Path:
        """By default, where it was last saved or else under its first words. It never replaces another chat."""
        if not self.turns:
            raise IngotError("The chat is empty. Send a message, then save it.")
        file = file or self.file or saved.place(self.turns[0][0])
        self.file = saved.write(self.contents, file, replace=file == self.file)
        return self.file
