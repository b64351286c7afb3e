"""Reads the text files that people write or edit, however their editor saved them."""

import codecs
import io
import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from runtime.system import disk
from runtime.system.atomic import atomic_write
from runtime.system.errors import IngotError

_MAX_JSON_BYTES = 32_000_000  # The index of a checkpoint with 100,000 tensors has 10 MB.
_DEEPEST = 64
_KEPT_START, _KEPT_END = 700, 300


class BadFile(IngotError):
    """An error about a file's contents. What it quotes is shortened and made valid text, since it can be anything."""

    def __init__(self, message: str) -> None:
        message = re.sub(r"[\ud800-\udc7f\udd00-\udfff]", "?", message)  # The others stand for a path's bytes.
        is_long = len(message) > _KEPT_START + _KEPT_END
        super().__init__(f"{message[:_KEPT_START]} ... {message[-_KEPT_END:]}" if is_long else message)


def user_path(given: str | os.PathLike[str]) -> Path:
    """Return the path with `~` expanded. For a user that does not exist, `Path.expanduser` would raise."""
    return Path(os.path.expanduser(given))


def decode_text(data: bytes, name: str) -> str:
    """Return the text in `data`, with Unix line endings. `name` is what errors call it."""
    return _decoded(io.BufferedReader(io.BytesIO(data)), name, None)


def read_text(path: Path, most_characters: int | None = None) -> str:
    """Return a file's text as `decode_text` would, or only its start, without reading the rest."""
    try:
        with path.open("rb") as file:
            return _decoded(file, str(path), most_characters)
    except OSError as error:
        raise IngotError(f"Cannot read {path}: {error.strerror}.") from error


def _decoded(file: io.BufferedReader, name: str, most_characters: int | None) -> str:
    """Decode the file as UTF-8, unless it starts with the byte-order mark of UTF-16."""
    encoding = "utf-16" if file.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"
    try:
        with io.TextIOWrapper(file, encoding) as reader:
            text = reader.read(most_characters)
    except UnicodeDecodeError as error:
        raise IngotError(f"{name} is not UTF-8 text. Save it as UTF-8.") from error
    if "\0" in text:
        raise IngotError(f"{name} is not UTF-8 text: it has NUL characters. Save it as UTF-8.")
    return text


def check_size(path: Path, most_bytes: int, consequence: str) -> None:
    if path.is_file() and path.stat().st_size > most_bytes:
        raise IngotError(f"{path} is larger than {most_bytes // 10**6} MB, {consequence}")


def write_output(path: Path, text: str) -> None:
    """Write a command's --output file, which appears whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with disk.writing(path, disk.OTHER_OUTPUT), atomic_write(path) as partial:
        partial.write_text(text, encoding="utf-8")


def parse_json(text: str | bytes, **options: Any) -> Any:
    """Parse JSON that is shallow enough to be compared, printed and saved, or raise ValueError."""
    with suppress(RecursionError):
        value = json.loads(text, **options)
        level = [value]
        for _ in range(_DEEPEST):
            containers = (each for each in level if isinstance(each, dict | list))
            level = [item for each in containers for item in (each.values() if isinstance(each, dict) else each)]
            if not level:
                return value
    raise ValueError("it is nested too deeply")


def read_json(path: Path, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    check_size(path, _MAX_JSON_BYTES, "which is too much for a JSON file. Correct it or download it again.")
    try:
        fields = parse_json(read_text(path))
    except ValueError as error:
        raise IngotError(f"{path} is not valid JSON ({error}). Correct it or download it again.") from error
    if not isinstance(fields, dict):
        raise IngotError(f"{path} must hold a JSON object. Correct it or download it again.")
    return fields
