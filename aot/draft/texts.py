"""The user's own training text: plain text, or chats as JSON."""

import json
from pathlib import Path
from typing import Any

from runtime.errors import IngotError
from runtime.files import check_size, read_text
from runtime.template import Message, exchange

Text = str | list[list[Message]]

MOST_BYTES = 200_000_000
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_FORMS = 'Give {"messages": [{"role": "user", "content": "..."}]}, {"prompt": "..."} or ShareGPT\'s "conversations".'


def read_training_text(path: Path) -> Text:
    """A .jsonl file has a chat on each line, and a .json file a list of them. Any other is plain text."""
    check_size(path, MOST_BYTES, "which no run would read. Give a part of it.")
    if not (text := read_text(path)).strip():
        raise IngotError(f"{path} is empty. Give a file with text, or leave out --text.")
    if (suffix := path.suffix.lower()) == ".jsonl":
        lines = [(f"{path}, line {number}", line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
        return [_chat(_parsed(line, where), where) for where, line in lines]
    if suffix == ".json":
        if not (isinstance(chats := _parsed(text, str(path)), list) and chats):
            raise IngotError(f"{path} must hold a list of chats. {_FORMS}")
        return [_chat(each, f"{path}, chat {number}") for number, each in enumerate(chats, 1)]
    return text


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
