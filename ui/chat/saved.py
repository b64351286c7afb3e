"""Reads and writes saved chats, which the terminal and the browser share."""

import json
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain, count
from pathlib import Path
from typing import Any

from platformdirs import user_data_path

from runtime import IngotError
from runtime.engine.conversation import Thoughts
from runtime.system.atomic import atomic_write
from runtime.system.digests import file_state
from runtime.system.files import parse_json, read_text, user_path
from runtime.system.locks import file_lock
from runtime.text.template import exchange

FORMAT_VERSION = 1
LARGEST = 32 * 2**20  # Bytes.
_LONGEST_NAME = 60  # Characters, so that a file's name stays within 255 bytes.


@dataclass(frozen=True)
class SavedChat:
    system: str | None
    turns: list[tuple[str, str]]
    model: str | None = None  # Only a record. A chat can go on with any model.
    thoughts: Thoughts = field(default_factory=dict)
    page: dict[str, str] = field(default_factory=dict)  # The browser's own: its settings, and an unsent message.

    def to_json(self) -> str:
        messages = exchange(*(text for turn in self.turns for text in turn))
        for turn, thought in self.thoughts.items():
            if turn < len(self.turns):  # Another thread may have added it since the turns were read.
                messages[2 * turn + 1] = {**messages[2 * turn + 1], "reasoning_content": thought}
        fields = {"format_version": FORMAT_VERSION, "model": self.model, "system": self.system, "messages": messages}
        return json.dumps(fields | ({"page": self.page} if self.page else {}), ensure_ascii=False, indent=2) + "\n"

    @staticmethod
    def from_json(text: str, source: object) -> "SavedChat":
        try:
            fields = parse_json(text)
            if not isinstance(fields, dict) or "format_version" not in fields:
                raise ValueError("it has no format_version")
            if (version := fields["format_version"]) != FORMAT_VERSION:
                raise IngotError(f"{source} has chat format {version!r:.40}, not {FORMAT_VERSION}. Upgrade Ingot.")
            if not all(isinstance(fields.get(name), str | None) for name in ("system", "model")):
                raise ValueError("its system and model must be text or null")
            turns = _turns(fields.get("messages"))
            thoughts = _thoughts(fields["messages"][1::2])
            chat = SavedChat(fields.get("system"), turns, fields.get("model"), thoughts, texts_of(fields.get("page")))
            chat.to_json().encode()  # JSON can spell half a character.
        except ValueError as error:
            raise IngotError(f"{source} is not a saved chat ({error}). Correct it, or open another.") from error
        return chat


def _turns(messages: Any) -> list[tuple[str, str]]:
    if not isinstance(messages, list):
        raise ValueError("it has no list of messages")
    for number, message in enumerate(messages):
        role = ("user", "assistant")[number % 2]
        if not (isinstance(message, dict) and message.get("role") == role and isinstance(message.get("content"), str)):
            raise ValueError(f"message {number + 1} must have the role {role} and text as its content")
        if role == "user" and not message["content"].strip():
            raise ValueError(f"message {number + 1} is empty")
    texts = [message["content"] for message in messages]
    return list(zip(texts[::2], [*texts[1::2], ""], strict=False))


def _thoughts(replies: list[dict[str, Any]]) -> Thoughts:
    thoughts = (reply.get("reasoning_content") for reply in replies)
    return {turn: thought for turn, thought in enumerate(thoughts) if thought and isinstance(thought, str)}


def texts_of(fields: object) -> dict[str, str]:
    return {name: each for name, each in fields.items() if isinstance(each, str)} if isinstance(fields, dict) else {}


def folder() -> Path:
    """Return the folder of chats. Ingot's own is closed to other accounts, since a chat's name is its first words."""
    if given := os.environ.get("INGOT_CHATS"):
        return user_path(given)
    own = user_data_path("ingot") / "chats"
    with suppress(OSError):
        own.chmod(0o700)
    return own


def names() -> list[str]:
    """Return the saved chats' names, newest first."""
    times = {}
    for path in folder().glob("*.json"):
        with suppress(FileNotFoundError):  # Another tab has just deleted it.
            if path.is_file():
                times[path.stem] = path.stat().st_mtime
    return sorted(times, key=lambda name: -times[name])


def search(words: str, among: Iterable[str]) -> list[str]:
    """Return the names of the chats that have all these words, in their names or their messages."""
    wanted, found, place = frozenset(words.casefold().split()), [], folder()
    for name in among:
        with suppress(OSError):
            if _has_words(path := place / f"{name}.json", file_state(path), wanted):
                found.append(name)
    return found


@lru_cache(20_000)
def _has_words(path: Path, _state: object, wanted: frozenset[str]) -> bool:
    texts = [path.stem]
    with suppress(IngotError):
        chat = read(path)
        texts += [*chain(*chat.turns), chat.page.get("draft", "")]
    whole = "\n".join(texts).casefold()
    return all(word in whole for word in wanted)


def path_for(name: str) -> Path:
    """Return the file for a name. It is in the folder of chats, whatever the name holds."""
    if name not in names():
        words = re.sub(r'[\x00-\x1f\x7f-\x9f\ud800-\udfff/\\:*?"<>|]', " ", name).split()
        name = " ".join(words)[:_LONGEST_NAME].strip(". ") or "Chat"
    return folder() / f"{name}.json"


def read(path: Path) -> SavedChat:
    if not os.path.isfile(path):
        raise IngotError(f"There is no saved chat {path.stem!r} in {path.parent}. Pick one from the list of chats.")
    if (size := path.stat().st_size) > LARGEST:
        raise IngotError(f"{path} has {size} bytes, but a chat may have {LARGEST}. Remove its oldest messages.")
    return SavedChat.from_json(read_text(path), path)


def write(chat: SavedChat, path: Path, replaces: SavedChat | None = None) -> Path:
    """Save a chat, and return its file.

    A file at `path` is replaced only if it holds exactly `replaces`. Otherwise the new file's name gets a number.
    """
    try:
        data = chat.to_json().encode()
    except UnicodeEncodeError as error:
        raise IngotError("The chat holds bytes that are not text. Correct its system prompt, and save it.") from error
    if len(data) > LARGEST:
        raise IngotError(f"This chat has {len(data)} bytes, but one that is saved may have {LARGEST}. Start another.")
    try:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with file_lock(path.parent):  # Nobody else may save here between our look at a file and our replacing it.
            target = path if replaces and _holds(path, replaces) else _unused(path)
            with atomic_write(target) as partial:
                partial.touch(0o600)
                partial.write_bytes(data)
        return target
    except OSError as error:
        raise IngotError(f"Cannot save to {path} ({error.strerror}). INGOT_CHATS can name another folder.") from error


def rename(path: Path, name: str, may_number: bool = False) -> Path:
    """Give a saved chat another name, and return its file. If that is taken, it is refused or gets a number."""
    with file_lock(path.parent):
        target = path_for(name)
        if os.path.lexists(target) and not os.path.samefile(target, path):
            if not may_number:
                raise IngotError(f"Another chat is named “{target.stem}”. Give this one a different name.")
            target = _unused(target)
        return path.rename(target)


def _holds(path: Path, chat: SavedChat) -> bool:
    try:
        return read(path) == chat
    except (IngotError, FileNotFoundError):
        return False


def _unused(path: Path) -> Path:
    numbered = (path.with_stem(f"{path.stem} ({number})") if number > 1 else path for number in count(1))
    return next(each for each in numbered if not os.path.lexists(each))
