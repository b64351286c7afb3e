"""Records which checkpoint a build or a calibration in the cache was made from.

The records are in a folder of their own, so that a build that is copied elsewhere does not carry its maker's paths.
"""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from runtime.format.records import restore
from runtime.system.atomic import atomic_write
from runtime.system.files import parse_json

FOLDER = "sources"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Provenance:
    sources: list[str] = field(default_factory=list)  # Copies of one checkpoint share a calibration.
    options: str = ""  # Of a calibration, for people to read.


def source_id(name: str) -> str:
    """Return the one spelling of a hub id or an absolute path. A GGUF file that is a link keeps its own name."""
    path = Path(name)
    if not path.is_absolute():
        return name
    return str(path.resolve() if path.is_dir() else path.parent.resolve() / path.name)


def record_path(entry: Path) -> Path:
    return entry.parent.parent / FOLDER / f"{entry.name}.json"


def read(entry: Path) -> Provenance:
    """Return an entry's record. It names no source if it is missing, damaged or of a newer format."""
    with suppress(OSError, ValueError, TypeError, KeyError, AttributeError):
        fields = parse_json(record_path(entry).read_bytes())
        if fields.pop("format_version") == FORMAT_VERSION:
            return restore(Provenance, fields)
    return Provenance()


def add(entry: Path, source: str, options: str = "") -> None:
    """Add a source to an entry's record. The caller holds the entry's lock."""
    record = Provenance(sorted({*read(entry).sources, source_id(source)}), options)
    path = record_path(entry)
    path.parent.mkdir(exist_ok=True)
    with atomic_write(path) as partial:
        partial.write_text(json.dumps({"format_version": FORMAT_VERSION, **asdict(record)}) + "\n")
