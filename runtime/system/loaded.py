"""Lets `ingot ps` see the models that this account's processes have loaded. Each engine keeps a small file for that."""

import json
import os
import secrets
import time
import weakref
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from platformdirs import user_cache_path


class LoadedModel(NamedTuple):
    folder: str
    model: str
    device: str
    size: int  # The bytes of its weights, and of its cache once that is full.
    context: int
    expires: float | None = None  # When a server will unload it, if it stays idle.
    pid: int = 0
    loaded_at: float = 0.0  # A process that has the same pid and started later is another.


class Listing:
    """A loaded model's entry, which lasts as long as this object. Where it cannot be written, there is none."""

    def __init__(self, model: LoadedModel) -> None:
        self._model = model._replace(pid=os.getpid(), loaded_at=time.time())
        self._path = _folder() / f"{os.getpid()}-{secrets.token_hex(4)}.json"
        weakref.finalize(self, _remove, self._path, os.getpid())
        self.set_expiry(None)

    def set_expiry(self, expires: float | None) -> None:
        with suppress(OSError):
            self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
            (partial := self._path.with_suffix(".partial")).write_text(
                json.dumps(self._model._replace(expires=expires))
            )
            partial.replace(self._path)  # It need not outlast a power cut, so nothing is synced.


def models() -> list[LoadedModel]:
    """Return the loaded models, and remove the entries of processes that were killed."""
    found = []
    for path in sorted(_folder().glob("*.json")):
        with suppress(OSError, ValueError, TypeError):
            model = LoadedModel(*json.loads(path.read_text()))
            if _is_running(model):
                found.append(model)
            else:
                path.unlink()
    return found


def _is_running(model: LoadedModel) -> bool:
    import psutil  # Loading a model must not pay for this import.

    with suppress(psutil.Error):
        process = psutil.Process(model.pid)
        return process.create_time() < model.loaded_at + 2 and process.status() != psutil.STATUS_ZOMBIE
    return False


def _folder() -> Path:
    return user_cache_path("ingot") / "loaded"


def _remove(path: Path, pid: int) -> None:
    with suppress(OSError):
        if pid == os.getpid():  # Not in a fork.
            path.unlink()
