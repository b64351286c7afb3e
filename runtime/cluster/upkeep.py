"""Removes the builds and deltas that no server needs any more: from the store, and from a node's copies of them.

In the store, a folder that a running server has put there holds that server's *lease*: a file with the time at which it
was last renewed. A folder goes once it has had leases and all have ended. One that a config names is kept for good.
"""

import re
import secrets
import shutil
import time
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import fsspec
from platformdirs import user_cache_path

from runtime.system.locks import file_lock

UNUSED_SECONDS = 7 * 86400  # After which a lease ends, and a node's copy goes.
MAX_UNUSED_BYTES = 10 * 10**9  # Of a node's copies.
_LEASE, _KEPT, _IN_USE = ".lease-1-", ".kept", ".in-use"  # The 1 is the version of a lease's format.
_OWN_LEASE = _LEASE + secrets.token_hex(8)
_FOLDER = "[0-9a-f]{32}"


def claim(url: str, index: str, for_good: bool) -> None:
    """Mark a folder of the store before it is filled. One that has no mark yet is an older config's, and is kept."""
    files, folder = _open(url)
    is_unmarked = files.exists(f"{folder}/{index}") and not _marks(files, folder)
    files.pipe_file(f"{folder}/{_KEPT if for_good or is_unmarked else _OWN_LEASE}", b"%d" % time.time())


def prune_store(store: str, needed: Collection[str], released: Collection[str]) -> None:
    """Renew this process's leases on the `needed` URLs, end those on the `released`, and remove what then has none."""
    files, root = _open(store)
    needed, released = ({url.rpartition("/")[2] for url in each} for each in (needed, released))
    for name in (each.rstrip("/").rpartition("/")[2] for each in files.ls(root, detail=False)):
        folder = f"{root}/{name}"
        with suppress(FileNotFoundError):  # Another server has been here first.
            if not re.fullmatch(_FOLDER, name) or not (marks := _marks(files, folder)) or _KEPT in marks:
                continue
            if name in needed:
                files.pipe_file(f"{folder}/{_OWN_LEASE}", b"%d" % time.time())
                continue
            ended = [
                each
                for each in marks
                if (each == _OWN_LEASE and name in released) or _has_expired(files, f"{folder}/{each}")
            ]
            if len(ended) == len(marks):  # `rm` would take brackets in the path for a pattern.
                ended = [*(each.rpartition("/")[2] for each in files.ls(folder, detail=False))]
                ended.sort(key=marks.__contains__)  # If this is cut short, a mark is left for the next time.
            for each in ended:
                files.rm_file(f"{folder}/{each}")
            with suppress(OSError):  # It has leases left, or the store has no real folders.
                files.rmdir(folder)


def _open(url: str) -> tuple[Any, str]:
    files, path = fsspec.url_to_fs(url)
    files.invalidate_cache()
    return files, path.rstrip("/")


def _marks(files: Any, folder: str) -> list[str]:
    names = (each.rpartition("/")[2] for each in files.ls(folder, detail=False))
    return [each for each in names if each == _KEPT or each.startswith(".lease-")]


def _has_expired(files: Any, lease: str) -> bool:
    """One that is being written, or that a later version wrote, has not."""
    text = files.cat_file(lease) if _LEASE in lease else b""
    return text.isdigit() and int(text) < time.time() - UNUSED_SECONDS


def fetched_folder() -> Path:
    return user_cache_path("ingot") / "fetched"


@contextmanager
def in_use(folder: Path) -> Iterator[None]:
    """Make the folder for a node's copy, and keep it from being pruned. Others are pruned meanwhile."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        with file_lock(folder.parent / ".lock"):
            folder.mkdir(exist_ok=True)
            stack.enter_context(file_lock(folder / _IN_USE, shared=True))
            _prune_copies(folder.parent)
        yield
        with suppress(OSError):
            (folder / _IN_USE).touch()


def _prune_copies(root: Path) -> None:
    """Remove the unused copies that are old, and then the oldest until the rest are few enough."""

    def refuse() -> None:
        raise BlockingIOError

    unused = []
    for folder in (each for each in root.iterdir() if re.fullmatch(_FOLDER, each.name)):
        try:
            with file_lock(folder / _IN_USE, if_busy=refuse):
                size = sum(each.stat().st_size for each in folder.iterdir())
                unused.append(((folder / _IN_USE).stat().st_mtime, size, folder))
        except BlockingIOError:
            (folder / _IN_USE).touch()
    kept = 0
    for used_at, size, folder in sorted(unused, reverse=True):
        if used_at < time.time() - UNUSED_SECONDS or kept + size > MAX_UNUSED_BYTES:
            shutil.rmtree(folder, ignore_errors=True)
        else:
            kept += size
