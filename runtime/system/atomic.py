"""Writes files and folders that appear whole or not at all, whether the disk fills, the process dies or power fails.

A failure leaves the old contents and nothing else. A kill can also leave a `NAME.partial-*` entry beside them.
Errors pass through unchanged, for the caller to word: see `disk.writing`.
"""

import os
import secrets
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from glob import escape
from pathlib import Path

PARTIAL_MARK = ".partial-"  # It follows the name of an entry that is being made or removed.


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield an unused path for the caller or a library to write. If the block succeeds, that file replaces `path`."""
    partial = _partial_path(path)
    try:
        yield partial
        _sync(partial)
        os.replace(partial, path)
    finally:
        with suppress(OSError):
            partial.unlink()
    _sync_name(path)


@contextmanager
def atomic_dir(path: Path, resume_in: Path | None = None) -> Iterator[Path]:
    """Yield a folder to fill. If the block succeeds, it replaces whatever is at `path`.

    The folder is new each time, since a killed writer's child may still be writing to the last one.
    For work that resumes, it is `resume_in` instead, which a failure leaves as it is.
    """
    scratch = _partial_path(path)
    folder = resume_in or scratch / "new"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield folder
        for each in [*folder.rglob("*"), folder]:
            _sync(each)
        _replace_dir(folder, path)
    finally:
        _remove(scratch)


def atomic_remove(path: Path) -> None:
    """Remove a file or folder so that nobody sees half of it. It needs no room, and its open files stay readable."""
    if os.path.lexists(path):
        _remove(path.rename(_partial_path(path)), ignore_errors=False)


def remove_partials(path: Path) -> None:
    """Remove what killed writers of `path` left. The caller holds a lock that keeps live writers away."""
    for each in path.parent.glob(escape(_partial_prefix(path)) + "?" * 8):
        _remove(each)


def _replace_dir(folder: Path, path: Path) -> None:
    """Move a folder to `path`. A rename cannot replace one, so the old is set aside until the new is there."""
    old = _partial_path(path)
    try:
        with suppress(FileNotFoundError):
            os.replace(path, old)
        os.replace(folder, path)
        _sync_name(path)
    finally:
        if os.path.lexists(old) and not os.path.lexists(path):
            os.replace(old, path)
        _remove(old)


def _partial_prefix(path: Path) -> str:
    start = os.fsencode(path.name)[:230].decode(errors="ignore")  # A name may have 255 bytes.
    return start + PARTIAL_MARK


def _partial_path(path: Path) -> Path:
    return path.parent / (_partial_prefix(path) + secrets.token_hex(4))


def _remove(path: Path, ignore_errors: bool = True) -> None:
    if os.path.isdir(path) and not path.is_symlink():
        shutil.rmtree(path, ignore_errors)
    elif os.path.lexists(path):
        path.unlink()


def _sync(path: Path) -> None:
    if sys.platform == "win32" and path.is_dir():  # It syncs only files, and only those that are open for writing.
        return
    descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # Some file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)


def _sync_name(path: Path) -> None:
    with suppress(PermissionError):  # A folder may be writable and yet not readable.
        _sync(path.parent)
