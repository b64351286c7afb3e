"""What the browser app remembers between runs, apart from its chats."""

import json
from contextlib import suppress
from pathlib import Path

from platformdirs import user_state_path

from runtime import IngotError
from runtime.system.atomic import atomic_write
from runtime.system.files import read_json
from ui.chat.saved import texts_of

FORMAT_VERSION = 1
_RECENT = 6


class Memory:
    """All of it is a convenience, so a file that cannot be read or written is passed over."""

    def __init__(self) -> None:
        self._path: Path | None = user_state_path("ingot") / "page.json"
        stored = {}
        with suppress(IngotError, OSError):
            stored = read_json(self._path, optional=True)
        if stored.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:  # A later Ingot's, which is left as it is.
            stored, self._path = {}, None
        recent = stored.get("recent")
        self.recent = [each for each in recent if isinstance(each, str)] if isinstance(recent, list) else []
        self.settings = texts_of(stored.get("settings"))  # For a new chat.
        self.compare = texts_of(stored.get("compare"))  # That tab's fields and answers.
        self._kept = self._as_json()

    def add_recent(self, model: str) -> None:
        self.recent = list(dict.fromkeys([model, *self.recent]))[:_RECENT]

    def keep(self) -> None:
        if self._path and (text := self._as_json()) != self._kept:
            with suppress(OSError):
                self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
                with atomic_write(self._path) as partial:
                    partial.touch(0o600)
                    partial.write_text(text)
                self._kept = text

    def _as_json(self) -> str:
        fields = {"recent": self.recent, "settings": dict(self.settings), "compare": dict(self.compare)}
        return json.dumps({"format_version": FORMAT_VERSION, **fields}, indent=2) + "\n"
