"""`model_map.yaml`: models known by name, and the settings that their checkpoints do not state."""

import os
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from runtime.format.sampling_ranges import check_defaults
from runtime.system.errors import IngotError
from runtime.system.files import BadFile, check_size, read_text, user_path

_PACKAGE = Path(__file__).resolve().parent
INSTALLED = (_PACKAGE / "model_map.yaml").exists()  # A wheel carries the map inside this package.
MODEL_MAP = (_PACKAGE if INSTALLED else _PACKAGE.parent) / "model_map.yaml"
_MAX_BYTES, _DEEPEST = 1_000_000, 100
_MAX_EXPANDED, _NODE_SIZE = 10_000_000, 100  # In characters, with each alias written out.


@dataclass(frozen=True)
class Row:
    """A model's entry in the map. `docs/models.md` explains the fields."""

    hf_model_name: str
    compile_flags: list[str] = field(default_factory=list)
    stop_token: list[int] = field(default_factory=list)
    max_tokens: int | None = None
    system_prompt: str | None = None
    chat_template: str | None = None
    draft: str | None = None
    calibration: str | None = None
    sampling: dict[str, float] = field(default_factory=dict)

    @property
    def is_local(self) -> bool:
        return Path(self.hf_model_name).is_absolute()

    @property
    def model(self) -> str:
        return short_name(self.hf_model_name)


def short_name(source: str) -> str:
    """Return a hub id as it is, but only a path's last part, so that a build does not carry its maker's paths."""
    return Path(source).name if Path(source).is_absolute() else source


_FIELDS: dict[str, tuple[type, str]] = {
    "hf_model_name": (str, "a Hugging Face id"),
    "compile_flags": (str, "a list of flags"),
    "stop_token": (int, "a token id or a list of them"),
    "max_tokens": (int, "a positive whole number below 2**31"),
    "system_prompt": (str, "text"),
    "chat_template": (str, "text"),
    "draft": (str, "a Hugging Face id or a folder"),
    "calibration": (str, "builtin, auto, none, or a text file's path"),
    "sampling": (dict, "settings and their values, such as {temperature: 0.6}"),
}


class _Loader(yaml.SafeLoader):
    """A YAML loader that bounds size and depth. A few aliases of aliases would otherwise take all memory."""

    def construct_document(self, node: yaml.Node) -> Any:
        waiting = [(node, 0)]
        size = 0
        while waiting:
            each, depth = waiting.pop()
            if isinstance(each, yaml.ScalarNode):
                size += len(each.value)
                if b"\0" in each.value.encode() or (each.tag.endswith((":int", ":float")) and len(each.value) > 100):
                    raise ValueError(f"line {each.start_mark.line + 1} has a null character, or too long a number")
            else:
                inner = chain(*each.value) if isinstance(each, yaml.MappingNode) else each.value
                waiting += [(child, depth + 1) for child in inner]
                size += _NODE_SIZE * len(each.value)
            if size > _MAX_EXPANDED or depth > _DEEPEST:
                raise ValueError("it is nested too deeply, or its aliases repeat too much")
        return super().construct_document(node)


def read_rows(path: Path = MODEL_MAP) -> dict[str, Row]:
    check_size(path, _MAX_BYTES, "which is too much for a model map. Remove some rows.")
    text = read_text(path)
    try:
        rows = yaml.load(text, _Loader)
    except Exception as error:  # A date or a tagged value can make the library raise anything.
        raise BadFile(f"{path} is not valid YAML: {error}") from error
    if not isinstance(rows, dict):
        raise BadFile(f"{path} must map each model's name to its fields.")
    return {str(name): _row(fields, f"{path}, row {name}") for name, fields in rows.items()}


def _row(given: Any, where: str) -> Row:
    """Check a row by hand: cache hits read the map, and so do chats on machines that have no pydantic."""
    if not isinstance(given, dict) or not given.get("hf_model_name"):
        raise BadFile(f"{where}: add an hf_model_name.")
    fields = {name: value for name, value in given.items() if value is not None}
    for name, value in fields.items():
        if name not in _FIELDS:
            raise BadFile(f"{where}: there is no field {name!r}. The fields are {', '.join(_FIELDS)}.")
        kind, meaning = _FIELDS[name]
        is_list = name in ("compile_flags", "stop_token")
        items = value if is_list and isinstance(value, list) else [value]
        if any(type(item) is not kind for item in items) or (name == "max_tokens" and not 0 < value < 2**31):
            raise BadFile(f"{where}: {name} is {value!r}, but must be {meaning}.")
        fields[name] = items if is_list else value
    try:
        check_defaults(fields.get("sampling", {}))
    except IngotError as error:
        raise BadFile(f"{where}: in sampling, {error}") from None
    return Row(**fields)


def find_draft(draft: str, row: Row) -> str:
    """Resolve the value of --draft to an absolute path or a Hugging Face id."""
    if draft == "auto":
        if not row.draft:
            raise BadFile(
                f"model_map.yaml names no draft head for {row.model}. Give --draft a folder or a Hugging Face id."
                " `ingot draft train` makes a head, and --speculate ngram needs none."
            )
        draft = row.draft
    if os.path.isdir(folder := os.path.expanduser(draft)):
        return os.path.realpath(folder)
    if not _is_hub_id(draft) or os.path.isfile(draft):
        raise BadFile(f"There is no draft head {draft!r}. Give its folder, a Hugging Face id (owner/name), or auto.")
    return draft


def _is_hub_id(name: str) -> bool:
    return name.count("/") == 1 and name[0] not in "./~"


def find_row(model: str) -> Row:
    """Return the row for a name, a path or a Hugging Face id, in that order. A model that has none gets defaults."""
    rows = read_rows()
    if model in rows:
        return rows[model]
    path = user_path(model)
    if model and os.path.isdir(path):  # Unlike Path's methods, these raise nothing for a name that is no path.
        return Row(str(path.resolve()))
    if os.path.isfile(path):
        with path.open("rb") as file:  # Ollama's files have no ending, and a download's may be a link.
            if file.read(4) == b"GGUF":
                return Row(str(path.parent.resolve() / path.name))
        raise BadFile(f"{model} is a file, but not GGUF. Give the folder of a checkpoint, with its config.json.")
    if model.lower().endswith(".gguf"):
        raise BadFile(f"There is no file {model}. Download it first, and give its path.")
    if not _is_hub_id(model):
        known = ", ".join(rows)
        raise BadFile(
            f"Unknown model {model!r}. Give a folder, a GGUF file, a Hugging Face id (owner/name), or one of: {known}."
        )
    return next((row for row in rows.values() if row.hf_model_name == model), Row(model))
