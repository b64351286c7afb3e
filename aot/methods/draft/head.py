"""The folder of an EAGLE head that we trained: the published files, and `ingot.json` beside them."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from aot.methods.schemas import HeadFields
from runtime.system.files import BadFile, read_json
from runtime.system.validation import validate

FORMAT_VERSION = 1
METADATA_FILE, WEIGHTS_FILE = "ingot.json", "pytorch_model.bin"  # Every version of the original reads this kind.


@dataclass(frozen=True)
class HeadMetadata:
    vocabulary: list[int] | None = None  # The tokens that it drafts, if not all.
    training: dict[str, Any] = field(default_factory=dict)  # How it was made. Only people read this.

    def save(self, folder: Path) -> None:
        fields = {"format_version": FORMAT_VERSION, "training": self.training, "vocabulary": self.vocabulary}
        (folder / METADATA_FILE).write_text(json.dumps(fields) + "\n", encoding="utf-8")


def read_vocabulary(path: Path, vocab_size: int) -> list[int] | None:
    if not path.exists():
        return None
    fields = read_json(path)
    if (version := fields.get("format_version")) != FORMAT_VERSION:
        raise BadFile(f"{path} has draft format {version!r}, not {FORMAT_VERSION}. Upgrade Ingot.")
    way_out = "Set it to null for all."
    tokens = validate(HeadFields, fields, str(path), way_out).vocabulary
    if tokens is not None and not 0 < len(tokens) == len({each for each in tokens if 0 <= each < vocab_size}):
        raise BadFile(f"{path}: vocabulary must list distinct ids below {vocab_size}. {way_out}")
    return tokens
