"""Records the names that `ingot pull` has given to builds, with what each was built from."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from aot import catalog
from aot.cache import keys, store
from runtime.format.records import restore
from runtime.system import disk
from runtime.system.atomic import atomic_write
from runtime.system.errors import IngotError
from runtime.system.files import BadFile, read_json, user_path
from runtime.system.locks import file_lock

FORMAT_VERSION = 1
_PATH_OPTIONS = ("calibration", "expert_allocation", "draft", "thresholds", "prune_experts", "chat_template")


@dataclass(frozen=True)
class Record:
    build: str  # Its folder's name. Once that is removed, the record counts for nothing.
    model: str
    options: dict[str, Any]
    state: str  # Of the row and the local files.


def read(artifacts: Path) -> dict[str, Record]:
    path = artifacts / store.NAMES_FILE
    try:
        fields = read_json(path) if os.path.exists(path) else {"format_version": FORMAT_VERSION, "names": {}}
        if (version := fields["format_version"]) != FORMAT_VERSION:
            raise IngotError(f"it has format {version!r:.20}, which a later Ingot reads")
        return restore(dict[str, Record], fields["names"])
    except (IngotError, KeyError, TypeError, ValueError) as error:
        advice = "Delete it, and pull the models again: their builds are kept."
        raise BadFile(f"The names in {path} cannot be read ({error}). {advice}") from error


def check_name(name: str, source: str | None) -> None:
    if not re.fullmatch(r"\w[\w.:/-]{0,199}", name) or name != catalog.plain_name(name):
        raise IngotError(
            f"{name!r:.300} cannot be a name. Use up to 200 letters, digits and . _ - : /, with a letter first."
        )
    if name in catalog.read_rows() and catalog.find_row(name).hf_model_name != source:
        raise IngotError(f"{name} is another model's name in the model map. Give another --name.")


def builds(artifacts: Path) -> set[str]:
    """Return the folders' names of the builds that have been pulled."""
    return {each.build for each in read(artifacts).values()}


def add(artifacts: Path, name: str, folder: Path, model: str, options: Mapping[str, Any]) -> None:
    """Give a build a name, which any other build then loses. `model` and `options` are what it was built from."""
    if (row := catalog.find_row(model)).is_local and not row.name:
        model = row.hf_model_name
    kept = dict(options)
    for each in kept.keys() & _PATH_OPTIONS:
        if kept[each] not in ("auto", "builtin", "mtp", "none") and user_path(kept[each]).exists():
            kept[each] = str(user_path(kept[each]).resolve())
    _change(artifacts, name, Record(folder.name, model, kept, state(model, kept)))


def add_bare(artifacts: Path, name: str, folder: Path) -> None:
    """Give a name to a build that cannot be made again."""
    _change(artifacts, name, Record(folder.name, "", {}, "bare"))


def remove(artifacts: Path, name: str) -> None:
    _change(artifacts, name, None)


def paths(options: Mapping[str, Any]) -> list[str]:
    """Return the files and folders that a record's options name."""
    return [options[each] for each in _PATH_OPTIONS if os.path.isabs(options.get(each, ""))]


def state(model: str, options: Mapping[str, Any]) -> str:
    """Return a key that changes with a user's row and with any local input, but not with Ingot's version."""
    row = catalog.find_row(model)
    own = [row.system_prompt, row.chat_template, row.sampling, row.stop_token, row.max_tokens] if row.name else []
    local = [row.hf_model_name] * row.is_local + paths(options)
    return keys.key(row.hf_model_name, own, [keys.input_state(Path(each)) for each in local])


def _change(artifacts: Path, name: str, record: Record | None) -> None:
    (artifacts / store.LOCKS).mkdir(exist_ok=True)
    with disk.writing(artifacts, store.MORE_ROOM), file_lock(artifacts / store.LOCKS / "names.lock"):
        records = (read(artifacts) | {name: record}).items()
        names = {
            key: asdict(each) for key, each in records if each and (artifacts / store.BUILDS / each.build).exists()
        }
        with atomic_write(artifacts / store.NAMES_FILE) as partial:
            partial.write_text(json.dumps({"format_version": FORMAT_VERSION, "names": names}, indent=2) + "\n")
