"""The artifact cache: where it is, how entries are named, and how they appear whole or not at all."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

from platformdirs import user_cache_path

from aot.catalog import INSTALLED

_ROOT = Path(__file__).resolve().parent.parent


def artifacts_folder(given: Path | None) -> Path:
    default = user_cache_path("ingot") if INSTALLED else _ROOT / "artifacts"
    return Path(given or os.environ.get("INGOT_ARTIFACTS") or default).expanduser().resolve()


def key(*inputs: object) -> str:
    return hashlib.sha256(json.dumps(inputs, sort_keys=True, default=repr).encode()).hexdigest()[:16]


def code_version(*patterns: str) -> str:
    """Changes whenever one of our source files that match does."""
    return key([path.read_bytes() for pattern in patterns for path in sorted(_ROOT.glob(pattern))])


def toolchain() -> dict[str, str]:
    return {name: version(name) for name in ("iree-base-compiler", "iree-turbine", "torch")}


def folder_state(folder: Path) -> list[tuple[str, int, int]]:
    """Stands for a checkpoint folder's contents without reading gigabytes."""
    files = [path for path in folder.iterdir() if path.suffix in (".json", ".jinja", ".safetensors", ".bin")]
    return sorted((path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files if path.is_file())


@contextmanager
def publish(path: Path) -> Iterator[Path]:
    """Gives a place to make a file or folder in, and moves it to `path` once that has succeeded."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as scratch:
        yield (draft := Path(scratch, path.name))
        try:
            draft.replace(path)
        except OSError:
            if not path.is_dir():  # If it is, another export has just finished the same build.
                raise


def link(source: Path, destination: Path) -> None:
    """A hard link takes no room and still leaves a build that can be copied."""
    try:
        destination.hardlink_to(source)
    except OSError:
        shutil.copyfile(source, destination)
