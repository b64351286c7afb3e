"""Reads the user's own training text: plain text, or chats as JSON."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from aot.cache import keys
from aot.calibration.generation import TrainingText
from runtime.system.errors import IngotError
from runtime.system.files import read_json, read_text
from runtime.text.template import Message, exchange

MAX_CHARACTERS = 20_000_000  # About five million tokens, whose states fill a quarter of most machines' memory.
_MAX_WHOLE_BYTES = 200_000_000  # Ingot 0.1.0 read files up to this size whole.
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_FORMS = 'Give {"messages": [{"role": "user", "content": "..."}]}, {"prompt": "..."} or ShareGPT\'s "conversations".'


def read_training_text(path: Path, plan_file: Path | None = None) -> TrainingText:
    """Return the start of the file, or all of it if the unfinished run in `plan_file` was begun on all of it."""
    text = _read(path, MAX_CHARACTERS)
    begun = read_json(plan_file).get("text") if plan_file and plan_file.is_file() and plan_file.stat().st_size else None
    if begun not in (None, keys.key(text)) and MAX_CHARACTERS < path.stat().st_size <= _MAX_WHOLE_BYTES:
        whole = _read(path, _MAX_WHOLE_BYTES)
        if keys.key(whole) == begun:
            return whole
    return text


def _read(path: Path, max_characters: int) -> TrainingText:
    """Read a chat from each line of a .jsonl file, a list of chats from a .json file, or else plain text."""
    text = read_text(path, max_characters + 1)
    is_cut = len(text) > max_characters
    if not text.strip():
        raise IngotError(f"{path} is empty. Give a file with text, or leave out --text.")
    if (suffix := path.suffix.lower()) == ".jsonl":
        if is_cut and "\n" in text:
            text = text.rpartition("\n")[0]
        lines = [(f"{path}, line {number}", line) for number, line in enumerate(text.split("\n"), 1)]
        return [_chat(_parsed(line, where), where) for where, line in lines if line.strip()]
    if suffix == ".json":
        chats = _first_items(text, path) if is_cut else _parsed(text, str(path))
        if not (isinstance(chats, list) and chats):
            raise IngotError(f"{path} must hold a list of chats. {_FORMS}")
        return [_chat(each, f"{path}, chat {number}") for number, each in enumerate(chats, 1)]
    return text


def _first_items(start: str, path: Path) -> list[Any]:
    """Return the whole items in the start of a JSON list."""
    items: list[Any] = []
    decoder, comma = json.JSONDecoder(), re.compile(r"\s*,\s*")
    gap = re.match(r"\s*\[\s*", start)
    with suppress(ValueError, RecursionError):
        while gap:
            item, end = decoder.raw_decode(start, gap.end())
            items.append(item)
            gap = comma.match(start, end)
    if items and 2 * end < len(start):  # It was not the cut that ended them.
        raise IngotError(f"{path} is not valid JSON after chat {len(items)}. Correct it.")
    return items


def _parsed(text: str, where: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise IngotError(f"{where} is not valid JSON ({error}). Correct it.") from error


def _chat(record: Any, where: str) -> list[Message]:
    match record:
        case {"prompt": str(prompt)}:
            return exchange(prompt)
        case {"messages": [_, *_] as turns} | {"conversations": [_, *_] as turns}:
            return [_message(each, where) for each in turns]
    raise IngotError(f"{where} is not a chat. {_FORMS}")


def _message(turn: Any, where: str) -> Message:
    match turn:
        case {"role": str(role), "content": str(content)} | {"from": str(role), "value": str(content)}:
            role = role.strip().lower()
            return {"role": _SHAREGPT_ROLES.get(role, role), "content": content}
    raise IngotError(f"{where} has a message without a role or without text. {_FORMS}")
