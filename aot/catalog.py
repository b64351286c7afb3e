"""What a MODEL stands for: a row of a model map, a path, a model of Ollama's or a Hugging Face id.

A map gives models short names, and the settings that their checkpoints do not state. One comes with Ingot, and a user
may have another.
"""

import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

import yaml
from platformdirs import user_config_path

from aot import ollama_store
from runtime.format.sampling_ranges import check_defaults
from runtime.system.advice import did_you_mean
from runtime.system.errors import IngotError
from runtime.system.files import BadFile, check_size, read_text, user_path

_PACKAGE = Path(__file__).resolve().parent
INSTALLED = (_PACKAGE / "model_map.yaml").exists()  # A wheel carries the map inside this package.
MODEL_MAP = (_PACKAGE if INSTALLED else _PACKAGE.parent) / "model_map.yaml"
AUTO_DRAFT, MTP = "auto", "mtp"
_HUB_ADDRESS = re.compile(r"^(https?://)?(hf|huggingface)\.co/", re.IGNORECASE)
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
    billions: float | None = field(default=None, repr=False)  # It shapes no build, so it stays out of the cache's keys.
    # No map has these.
    name: str | None = None  # The user's or Ollama's, which its builds then go by.
    forced_template: str | None = None  # From --chat-template. It replaces the checkpoint's.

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
    "draft": (str, "a model's name, a Hugging Face id, a folder or mtp"),
    "calibration": (str, "builtin, auto, none, or a text file's path"),
    "sampling": (dict, "settings and their values, such as {temperature: 0.6}"),
    "billions": (float, "a positive number of parameters, such as 0.36"),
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


def user_map() -> Path:
    return user_config_path("ingot", appauthor=False) / MODEL_MAP.name


def read_rows() -> dict[str, Row]:
    """Return all the rows. One of the user's replaces any of ours that has its name."""
    path = user_map()
    own = read_map(path) if os.path.lexists(path) else {}
    return builtin_rows() | {name: _users_row(name, row, path.parent) for name, row in own.items()}


@cache
def builtin_rows() -> dict[str, Row]:
    return read_map(MODEL_MAP)


def _users_row(name: str, row: Row, folder: Path) -> Row:
    def located(given: str) -> str:
        return os.path.normpath(folder / user_path(given)) if given.startswith(("~", "./", "../")) else given

    paths = {
        each: located(given) for each in ("hf_model_name", "draft", "calibration") if (given := getattr(row, each))
    }
    return replace(row, name=name, **paths)  # type: ignore[arg-type]


def read_map(path: Path) -> dict[str, Row]:
    check_size(path, _MAX_BYTES, "which is too much for a model map. Remove some rows.")
    text = read_text(path)
    try:
        rows = yaml.load(text, _Loader)
    except Exception as error:  # A date or a tagged value can make the library raise anything.
        raise BadFile(f"{path} is not valid YAML: {error}") from error
    if rows is None:  # It has only comments.
        return {}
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
        kinds = (int, float) if kind is float else (kind,)
        is_size = name in ("max_tokens", "billions")
        if any(type(item) not in kinds for item in items) or (is_size and not 0 < value < 2**31):
            raise BadFile(f"{where}: {name} is {value!r}, but must be {meaning}.")
        fields[name] = items if is_list else value
    try:
        check_defaults(fields.get("sampling", {}))
    except IngotError as error:
        raise BadFile(f"{where}: in sampling, {error}") from None
    return Row(**fields)


def find_draft(draft: str, row: Row) -> str | None:
    """Resolve --draft to an absolute path, a Hugging Face id or MTP. AUTO_DRAFT stays if the row names none."""
    draft = row.draft or draft if draft == AUTO_DRAFT else draft
    if draft in (AUTO_DRAFT, MTP, "none"):
        return None if draft == "none" else draft
    if os.path.isdir(folder := os.path.expanduser(draft)):
        return os.path.realpath(folder)
    try:
        return find_row(draft).hf_model_name
    except BadFile as error:
        choices = "a smaller model, a head's folder or Hugging Face id, mtp, auto or none"
        raise BadFile(f"There is no draft {draft!r}. Give --draft {choices}.") from error


def _is_hub_id(name: str) -> bool:
    return name.count("/") == 1 and name[0] not in "./~" and "\\" not in name and name[1] != ":" and name[-1] != "/"


def plain_name(model: str) -> str:
    """Return a name without the hub's address before it, or Ollama's default tag after it."""
    bare, is_address = _HUB_ADDRESS.subn("", model)
    return (bare.rstrip("/") if is_address else bare).removesuffix(":latest")


def find_row(model: str, other_names: Callable[[], Iterable[str]] = list) -> Row:
    """Return the row for a name, a path, a model of Ollama's or a Hugging Face id, in that order.

    A model that has no row gets defaults. `other_names` are offered with the known ones, if this one is wrong.
    """
    rows = read_rows()
    if row := rows.get(model.removesuffix(":latest")):
        if not row.name:
            return row
        found = _find_source(row.hf_model_name, list)  # A user's row may name any kind of source.
        settings = dict(system_prompt=found.system_prompt) if row.system_prompt is None else {}
        return replace(row, hf_model_name=found.hf_model_name, sampling=found.sampling | row.sampling, **settings)  # type: ignore[arg-type]
    found = _find_source(model, lambda: [*other_names(), *rows])
    ours = (row for name, row in rows.items() if name in builtin_rows())
    return next((row for row in ours if row.hf_model_name == found.hf_model_name), found)


def _find_source(model: str, names: Callable[[], Iterable[str]]) -> Row:
    path = user_path(model)
    if model and os.path.isdir(path):  # Unlike Path's methods, these raise nothing for a name that is no path.
        return Row(str(path.resolve()))
    if os.path.isfile(path):
        return Row(_gguf_path(path))
    if (":" in model or not _is_hub_id(model)) and (stored := ollama_store.find(model)):
        settings = stored.system_prompt(), stored.sampling()
        return Row(_gguf_path(stored.weights()), system_prompt=settings[0], sampling=settings[1], name=stored.name)
    name = plain_name(model)
    is_file = name.lower().endswith(".gguf") and ":" not in name[2:]  # After a colon, it is a file of the hub's.
    if _is_hub_id(name) and not is_file:
        return Row(name)
    if is_file:
        raise BadFile(f"There is no file {model}. Give its path, or a Hugging Face id such as owner/name:Q4_K_M.")
    if name == model and (re.search(r"[/\\]", model) or model.startswith(("~", "."))):
        raise BadFile(f"There is no folder {model}. Check its path.")
    close = did_you_mean(name, [*names(), *(each.name for each in ollama_store.models())])
    if ":" in model:
        close += " Ingot takes the models that Ollama has here, but cannot pull from its library."
    raise BadFile(
        f"Unknown model {model!r}.{close} Give a folder, a GGUF file, a Hugging Face id (owner/name), or a known name."
        " `ingot list --all` shows those."
    )


def _gguf_path(path: Path) -> str:
    with path.open("rb") as file:  # Ollama's files have no ending, and a download's may be a link.
        if file.read(4) != b"GGUF":
            raise BadFile(f"{path} is a file, but not GGUF. Give the folder of a checkpoint, with its config.json.")
    return str(path.parent.resolve() / path.name)
