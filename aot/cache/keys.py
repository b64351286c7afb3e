"""Cache keys: each is a hash of all the inputs that shape an entry."""

import hashlib
import json
import re
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path

from runtime.system.digests import file_state
from runtime.system.errors import IngotError

_ROOT = Path(__file__).resolve().parents[2]
KEY_PATTERN = "[0-9a-f]{16}"
TOOL_TEMPLATE_FILE = "additional_chat_templates/tool_use.jinja"
POOLING_FILES = "*Pooling/config.json"  # With the one above, all that is read from a checkpoint's subfolders.
SLOW_TOKENIZER_FILES = ("tokenizer.model", "vocab.json", "merges.txt")  # They stand in for a missing tokenizer.json.
_CHECKPOINT_FILES = (".json", ".jinja", ".safetensors", ".bin", ".pt", ".pkl", *SLOW_TOKENIZER_FILES)


def key(*inputs: object) -> str:
    return hashlib.sha256(json.dumps(inputs, sort_keys=True, default=repr).encode()).hexdigest()[:16]


def code_version(*packages: str) -> str:
    """Return a hash of the source in packages such as "aot/model", to key a stage that is cheap to repeat."""
    sources = {package: sorted((_ROOT / package).rglob("*.py")) for package in packages}
    if missing := [package for package, paths in sources.items() if not paths]:
        raise IngotError(f"{_ROOT / missing[0]} is missing, and it shapes a build. Install Ingot again.")
    return key([path.read_bytes() for paths in sources.values() for path in paths])


def toolchain() -> dict[str, str]:
    return {name: version(name) for name in ("iree-base-compiler", "iree-turbine", "torch")}


def builder_version() -> dict[str, str]:
    """Return the toolchain's versions, and a hash of all our own code that has a part in a build."""
    return toolchain() | {"ingot": code_version("aot", "runtime/format")}


def folder_state(folder: Path, endings: Iterable[str]) -> list[tuple[str, tuple[int, int, int]]]:
    """Return a fingerprint of a checkpoint's files that have these endings, without reading gigabytes."""
    paths = [*folder.iterdir(), folder / TOOL_TEMPLATE_FILE, *folder.glob(POOLING_FILES)]
    files = (path for path in paths if path.name.endswith(tuple(endings)) and path.is_file())
    return sorted((path.name, file_state(path)) for path in files)


def input_state(path: Path) -> object:
    """Return a fingerprint of a checkpoint's folder, or of a file with any others that it is split into."""
    if path.is_dir():
        return folder_state(path, _CHECKPOINT_FILES)
    split = re.search(r"-of-\d+\.gguf$", path.name)
    return folder_state(path.parent, [split[0]]) if split else file_state(path)
