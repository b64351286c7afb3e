"""Reads the text files that people write or edit, however their editor saved them."""

import json
import tempfile
from pathlib import Path
from typing import Any

from runtime.errors import IngotError


def read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n").replace("\r", "\n")
    except OSError as error:
        raise IngotError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise IngotError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def check_size(path: Path, most_bytes: int, consequence: str) -> None:
    if path.is_file() and path.stat().st_size > most_bytes:
        raise IngotError(f"{path} is larger than {most_bytes // 10**6} MB, {consequence}")


def write_whole(path: Path, text: str) -> None:
    """The file appears whole, or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        (draft := Path(scratch, path.name)).write_text(text, encoding="utf-8")
        draft.replace(path)


def read_json(path: Path, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    try:
        fields = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise IngotError(f"{path} is not valid JSON ({error}). Correct it or download it again.") from error
    if not isinstance(fields, dict):
        raise IngotError(f"{path} must hold a JSON object. Correct it or download it again.")
    return fields
