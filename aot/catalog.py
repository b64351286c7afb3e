"""`model_map.yaml`: models known by name, and the settings that their checkpoints do not state."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from runtime.errors import IngotError
from runtime.files import read_text

_PACKAGE = Path(__file__).resolve().parent
INSTALLED = (_PACKAGE / "model_map.yaml").exists()  # A wheel carries the map inside this package.
MODEL_MAP = (_PACKAGE if INSTALLED else _PACKAGE.parent) / "model_map.yaml"


@dataclass(frozen=True)
class Row:
    hf_model_name: str
    compile_flags: list[str] = field(default_factory=list)
    stop_token: list[int] = field(default_factory=list)
    max_tokens: int | None = None
    system_prompt: str | None = None
    chat_template: str | None = None
    draft: str | None = None
    calibration: str | None = None

    @property
    def is_local(self) -> bool:
        return Path(self.hf_model_name).is_absolute()

    @property
    def model(self) -> str:
        return short_name(self.hf_model_name)


def short_name(source: str) -> str:
    """A folder goes by its own name, so that a build does not carry its maker's paths."""
    return Path(source).name if Path(source).is_absolute() else source


_FIELDS: dict[str, tuple[type, str]] = {
    "hf_model_name": (str, "a Hugging Face id"),
    "compile_flags": (str, "a list of flags"),
    "stop_token": (int, "a token id or a list of them"),
    "max_tokens": (int, "a positive whole number"),
    "system_prompt": (str, "text"),
    "chat_template": (str, "text"),
    "draft": (str, "a Hugging Face id or a folder"),
    "calibration": (str, "auto, or a text file's path"),
}


def read_rows(path: Path = MODEL_MAP) -> dict[str, Row]:
    try:
        rows = yaml.safe_load(read_text(path))
    except yaml.YAMLError as error:
        raise IngotError(f"{path} is not valid YAML: {error}") from error
    if not isinstance(rows, dict):
        raise IngotError(f"{path} must map each model's name to its fields.")
    return {str(name): _row(fields, f"{path}, row {name}") for name, fields in rows.items()}


def _row(given: Any, where: str) -> Row:
    if not isinstance(given, dict) or not given.get("hf_model_name"):
        raise IngotError(f"{where}: add an hf_model_name.")
    fields = {name: value for name, value in given.items() if value is not None}
    for name, value in fields.items():
        if name not in _FIELDS:
            raise IngotError(f"{where}: there is no field {name!r}. The fields are {', '.join(_FIELDS)}.")
        (kind, meaning), is_list = _FIELDS[name], name in ("compile_flags", "stop_token")
        items = value if is_list and isinstance(value, list) else [value]
        if any(type(item) is not kind for item in items) or (name == "max_tokens" and value < 1):
            raise IngotError(f"{where}: {name} is {value!r}, but must be {meaning}.")
        fields[name] = items if is_list else value
    return Row(**fields)


def find_draft(draft: str, row: Row) -> str:
    """An absolute path, or a Hugging Face id."""
    if draft == "auto":
        if not row.draft:
            raise IngotError(
                f"model_map.yaml names no draft head for {row.model}. Give --draft a folder or a Hugging Face id."
                " `ingot draft train` makes a head, and --speculate ngram needs none."
            )
        draft = row.draft
    if draft and (folder := Path(draft).expanduser()).is_dir():
        return str(folder.resolve())
    if not _is_hub_id(draft) or Path(draft).is_file():
        raise IngotError(f"There is no draft head {draft!r}. Give its folder, a Hugging Face id (owner/name), or auto.")
    return draft


def _is_hub_id(name: str) -> bool:
    return name.count("/") == 1 and name[0] not in "./~"


def find_row(model: str) -> Row:
    """The row for a name, a path or a Hugging Face id, in that order; one is made up for a model without."""
    rows = read_rows()
    if model in rows:
        return rows[model]
    if model and (folder := Path(model).expanduser()).is_dir():
        return Row(str(folder.resolve()))
    if (path := Path(model).expanduser()).is_file():
        with path.open("rb") as file:  # Ollama's files have no ending, and a download's may be a link.
            if file.read(4) == b"GGUF":
                return Row(str(path.parent.resolve() / path.name))
        raise IngotError(f"{model} is a file, but not GGUF. Give the folder of a checkpoint, with its config.json.")
    if model.lower().endswith(".gguf"):
        raise IngotError(f"There is no file {model}. Download it first, and give its path.")
    if not _is_hub_id(model):
        known = ", ".join(rows)
        raise IngotError(
            f"Unknown model {model!r}. Give a folder, a GGUF file, a Hugging Face id (owner/name), or one of: {known}."
        )
    return next((row for row in rows.values() if row.hf_model_name == model), Row(model))
