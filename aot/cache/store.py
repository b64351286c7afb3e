"""The artifact cache. An entry is a folder that one process makes, that appears whole, and is verified before reuse.

Locks are taken in this order: the cache, a build, its parts.
"""

import errno
import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

from platformdirs import user_cache_path

from aot.catalog import INSTALLED, MODEL_MAP
from aot.progress import say
from runtime.system import disk
from runtime.system.atomic import PARTIAL_MARK, atomic_dir, remove_partials
from runtime.system.digests import digest_files, find_mismatch
from runtime.system.errors import IngotError
from runtime.system.files import user_path
from runtime.system.locks import file_lock

BUILDS, CALIBRATIONS, LOCKS = "builds", "calibrations", "locks"
PARTS = (CALIBRATIONS, "weights", "mlir", "vmfb")
UNFINISHED_MARK = f"{PARTIAL_MARK}kept"  # It follows the name of an entry whose making resumes after a stop.
NAMES_FILE = "names.json"
_DIGESTS_FILE = "digests.json"
MORE_ROOM = "Make room (`ingot cache list` shows what is kept), or give --artifacts a folder on another disk."


def artifacts_folder(given: Path | None) -> Path:
    default = user_cache_path("ingot") if INSTALLED else MODEL_MAP.parent / "artifacts"
    return user_path(given or os.environ.get("INGOT_ARTIFACTS") or default).resolve()


def download_folder(source: str) -> Path:
    """Return where Hugging Face's client keeps a repository, which may be named with a tag."""
    from huggingface_hub.constants import HF_HUB_CACHE

    return Path(HF_HUB_CACHE, f"models--{source.partition(':')[0].replace('/', '--')}")


@contextmanager
def lock_cache(artifacts: Path, exclusive: bool = False) -> Iterator[None]:
    """Hold the whole cache's lock. Exports share it, and whatever removes entries must hold it exclusively."""

    def refuse_to_wait() -> None:
        if exclusive:
            raise IngotError(f"An export is using {artifacts}. Try again when it has ended.")

    with disk.writing(artifacts, MORE_ROOM), ExitStack() as stack:
        try:
            (artifacts / LOCKS).mkdir(parents=True, exist_ok=True)
            stack.enter_context(file_lock(artifacts / LOCKS / "cache.lock", not exclusive, refuse_to_wait))
        except OSError as error:
            if error.errno not in (errno.EROFS, errno.EACCES, errno.EPERM):
                raise
            other = "Name a build's folder (`ingot cache list`), or give --artifacts another cache."
            way_out = "Nothing was removed." if exclusive else f"It has no such build. {other}"
            raise IngotError(f"Cannot write in the cache {artifacts} ({error.strerror}). {way_out}") from error
        yield


def lock_entry(entry: Path) -> AbstractContextManager[None]:
    """Hold an entry's lock, waiting for any other export that is making it."""
    lock = entry.parent.parent / LOCKS / f"{entry.name}.lock"
    return file_lock(lock, if_busy=lambda: say(f"Waiting for another export to finish {entry}"))


def get_or_make(
    entry: Path, is_whole: Callable[[Path], bool], make: Callable[[Path], None], resumes: bool = False
) -> Path:
    """Return an entry. Unless it is there, or another export finishes it first, `make` fills a folder for it.

    The folder is empty, unless it `resumes`: then it holds what an earlier try left.
    """
    with lock_entry(entry):
        remove_partials(entry)
        if not (entry.exists() and is_whole(entry)):
            with atomic_dir(entry, unfinished(entry) if resumes else None) as folder:
                make(folder)
    return entry


def get_or_make_part(entry: Path, make: Callable[[Path], None], resumes: bool = False) -> Path:
    """Like `get_or_make`, for an entry that builds are assembled from. A file of its hashes verifies it."""

    def make_with_digests(folder: Path) -> None:
        make(folder)
        (folder / _DIGESTS_FILE).write_text(json.dumps(digest_files(folder)))

    return get_or_make(entry, _is_whole_part, make_with_digests, resumes)


def unfinished(entry: Path) -> Path:
    """Return the folder that holds the progress of an entry whose making resumes."""
    return entry.with_name(entry.name + UNFINISHED_MARK)


def link(source: Path, folder: Path) -> None:
    """Put a file in a folder by a hard link, which takes no room and still leaves a build that can be copied."""
    try:
        (folder / source.name).hardlink_to(source)
    except OSError:
        shutil.copyfile(source, folder / source.name)


def _is_whole_part(entry: Path) -> bool:
    try:
        digests = json.loads((entry / _DIGESTS_FILE).read_bytes())
        return bool(digests) and not find_mismatch(entry, digests)
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return False
