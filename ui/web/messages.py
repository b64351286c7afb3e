"""A user's message with its attached files. They are part of its text, so any chat and any model can take them."""

import re
from html import escape, unescape
from typing import NamedTuple

from runtime import IngotError

LONGEST = 1_000_000  # Characters, with the files.
_START, _END = re.compile(r'<file name="([^"\n]{1,2000})">\n'), "\n</file>\n\n"


class Attachment(NamedTuple):
    name: str
    text: str


def join(files: list[Attachment], text: str) -> str:
    """The files come first, since a model best remembers a question that comes last."""
    return "".join(f'<file name="{escape(each.name)}">\n{each.text}{_END}' for each in files) + text


def split(message: str) -> tuple[list[Attachment], str]:
    files, at = [], 0
    while (start := _START.match(message, at)) and (end := message.find(_END, start.end())) >= 0:
        files.append(Attachment(unescape(start[1]), message[start.end() : end]))
        at = end + len(_END)
    return files, message[at:]


def merge(first: str, second: str) -> str:
    """Return one message with the files and the texts of both."""
    (files, text), (more_files, more_text) = split(first), split(second)
    return join(files + more_files, "\n\n".join(filter(None, [text, more_text])))


def check(message: str) -> None:
    if not message.strip():
        raise IngotError("The message is empty. Write something for the model to answer.")
    if len(message) > LONGEST:
        raise IngotError(f"The message has {len(message):,} characters. Send at most {LONGEST:,}.")
