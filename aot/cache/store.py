"""The artifact cache. An entry is a folder that one process makes, that appears whole, and that is proved before reuse.

The locks are the operating system's, so a killed export holds none. Their order is: the cache, a build, its parts.
"""

import errno
import fcntl
import json
import os
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from glob import escape
from pathlib import Path
from typing import TextIO

from platformdirs import user_cache_path

from aot.catalog import INSTALLED, MODEL_MAP
from aot.progress import say
from runtime.system import disk
from runtime.system.digests import digest_files, find_fault
from runtime.system.errors import IngotError
from runtime.system.files import user_path

BUILDS, CALIBRATIONS, LOCKS = "builds", "calibrations", "locks"
PARTS = (CALIBRATIONS, "weights", "mlir", "vmfb")
DRAFT_MARK = ".partial-"  # After an entry's name, in a folder that is being made or removed.
UNFINISHED_MARK = f"{DRAFT_MARK}kept"  # Likewise, in one whose making goes on after a stop.
_DIGESTS_FILE = "digests.json"
MORE_ROOM = "Make room (`ingot cache list` shows what is kept), or give --artifacts a folder on another disk."


def artifacts_folder(given: Path | None) -> Path:
    default = user_cache_path("ingot") if INSTALLED else MODEL_MAP.parent / "artifacts"
    return user_path(given or os.environ.get("INGOT_ARTIFACTS") or default).resolve()


@contextmanager
def holding(artifacts: Path, alone: bool = False) -> Iterator[None]:
    """Exports share the cache. Whatever removes entries must hold it alone."""
    with disk.writing(artifacts, MORE_ROOM), _open_cache_lock(artifacts, alone) as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB if alone else fcntl.LOCK_SH)
        except BlockingIOError:
            raise IngotError(f"An export is using {artifacts}. Try again when it has ended.") from None
        yield


def obtain(entry: Path, is_whole: Callable[[Path], bool], make: Callable[[Path], None], resumes: bool = False) -> Path:
    """`make` fills a folder. It is not called if the entry is there, or another export finishes it first.

    The folder is empty, unless it `resumes`: then it holds what an earlier try left.
    """
    kept = unfinished(entry)
    with locked(entry):
        for draft in set(entry.parent.glob(f"{escape(entry.name)}{DRAFT_MARK}*")) - {kept}:  # A killed export's.
            shutil.rmtree(draft, ignore_errors=True)
        if entry.exists() and is_whole(entry):
            return entry
        with nullcontext(kept) if resumes else _scratch(entry) as draft:
            draft.mkdir(parents=True, exist_ok=True)
            make(draft)
            for path in draft.iterdir():
                with path.open("rb") as file:
                    os.fsync(file.fileno())
            discard(entry)
            draft.rename(entry)
    return entry


def part(entry: Path, make: Callable[[Path], None], resumes: bool = False) -> Path:
    """An entry that builds are put together from."""

    def make_with_digests(draft: Path) -> None:
        make(draft)
        (draft / _DIGESTS_FILE).write_text(json.dumps(digest_files(draft)))

    return obtain(entry, _is_whole_part, make_with_digests, resumes)


def unfinished(entry: Path) -> Path:
    """Return the folder that holds the progress of an entry whose making resumes."""
    return entry.with_name(entry.name + UNFINISHED_MARK)


def discard(entry: Path) -> None:
    """It vanishes at once, so nobody sees half of it. A process that has its files open can go on.

    It makes no folder on the way, since a full disk would refuse that.
    """
    if os.path.lexists(entry):
        gone = entry.rename(entry.with_name(f"{entry.name}{DRAFT_MARK}{secrets.token_hex(4)}"))
        if gone.is_dir() and not gone.is_symlink():
            shutil.rmtree(gone)
        else:
            gone.unlink()


def link(source: Path, folder: Path) -> None:
    """A hard link takes no room and still leaves a build that can be copied."""
    try:
        (folder / source.name).hardlink_to(source)
    except OSError:
        shutil.copyfile(source, folder / source.name)


def _open_cache_lock(artifacts: Path, is_removing: bool) -> TextIO:
    try:
        (artifacts / LOCKS).mkdir(parents=True, exist_ok=True)
        return (artifacts / LOCKS / "cache.lock").open("a+")
    except OSError as error:
        if error.errno not in (errno.EROFS, errno.EACCES, errno.EPERM):
            raise
        way_out = (
            "Nothing was removed."
            if is_removing
            else "It has no such build. Name a build's folder (`ingot cache list`), or give --artifacts another cache."
        )
        raise IngotError(f"Cannot write in the cache {artifacts} ({error.strerror}). {way_out}") from error


def _is_whole_part(entry: Path) -> bool:
    try:
        digests = json.loads((entry / _DIGESTS_FILE).read_bytes())
        return bool(digests) and not find_fault(entry, digests)
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return False


@contextmanager
def _scratch(entry: Path) -> Iterator[Path]:
    """Its name is new each time, since a killed export's compiler may still be writing to the last one."""
    entry.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=entry.name + DRAFT_MARK, dir=entry.parent) as folder:
        yield Path(folder, "entry")


@contextmanager
def locked(entry: Path) -> Iterator[None]:
    """Hold an entry's lock, waiting for any other export that is making it."""
    with (entry.parent.parent / LOCKS / f"{entry.name}.lock").open("a+") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say(f"Waiting for another export to finish {entry}")
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield
