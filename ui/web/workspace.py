"""All that the browser app holds: its open chats, its builds and its comparison. A page holds none of it."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from runtime import IngotError
from ui.chat import saved
from ui.chat.models import ModelPool
from ui.web.comparison import Comparison
from ui.web.jobs import Builds
from ui.web.memory import Memory
from ui.web.open_chat import OpenChat

_KEEP_SECONDS = 1  # Between writes of a chat that is changing.
_UNSEEN_SECONDS = 600  # After which a chat that no page shows lets go of its model, and is closed if it is saved.


class Workspace:
    """Hold `lock` to use it."""

    def __init__(self, models: ModelPool) -> None:
        self.models, self.memory, self.builds = models, Memory(), Builds()
        self.comparison = Comparison(models, self.builds, self.memory.compare)
        self.build_form: dict[str, str] = {}
        self.chats: dict[str, OpenChat] = {}  # By id.
        self.lock = threading.RLock()

    def new_chat(self, like: OpenChat | None = None) -> OpenChat:
        """Return an empty chat, with the model and the settings of another, or else those last used."""
        chat = OpenChat(
            self.models, self.builds, self.memory, like.choice if like else self.models.latest or self.models.first
        )
        if like:
            chat.settings, chat.typed_system, chat.session.system = (
                dict(like.settings),
                like.typed_system,
                like.session.system,
            )
        self.chats[chat.id] = chat
        return chat

    def open_chat(self, name: str, like: OpenChat | None = None) -> OpenChat:
        if found := self._by_name(name):
            return found
        chat = self.new_chat(like)
        try:
            chat.read(self._file(name))
        except (IngotError, OSError):
            self.close_chat(chat)
            raise
        return chat

    def close_chat(self, chat: OpenChat, deletes: bool = False) -> None:
        chat.close(deletes)
        self.chats.pop(chat.id, None)

    def rename_chat(self, name: str, to: str) -> None:
        if chat := self._by_name(name):
            chat.rename(to)
        else:
            saved.rename(self._file(name), to)

    def delete_chat(self, name: str) -> None:
        if chat := self._by_name(name):
            self.close_chat(chat, deletes=True)
        else:
            self._file(name).unlink()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Keep everything saved for the length of a block, and then end all work."""
        ended = threading.Event()

        def keep_saving() -> None:
            while not ended.wait(_KEEP_SECONDS):
                self._keep()

        threading.Thread(target=keep_saving, daemon=True).start()
        try:
            yield
        finally:
            ended.set()
            with self.lock:
                jobs = [*self.builds.all(), self.comparison.job, *(each.job for each in self.chats.values())]
            for job in filter(None, jobs):
                job.stop()
            self._keep()  # First, in case a job is slow to end.
            for job in filter(None, jobs):
                job.join()
            self._keep()

    def _keep(self) -> None:
        with self.lock:
            self.memory.keep()
            for chat in list(self.chats.values()):
                chat.keep()
                if time.monotonic() - chat.seen_at > _UNSEEN_SECONDS and not chat.is_busy:
                    chat.session.release_if_idle()
                    if chat.is_kept:
                        self.close_chat(chat)

    def _by_name(self, name: str) -> OpenChat | None:
        return next((each for each in self.chats.values() if name and each.name == name), None)

    @staticmethod
    def _file(name: str) -> Path:
        if name not in saved.names():
            raise IngotError(f"The chat “{name}” is no longer there. Pick another from the list.")
        return saved.path_for(name)
