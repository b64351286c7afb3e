"""Tells a full disk from other failures, in whatever words a library reports it."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from runtime.system.errors import FULL_DISK, DiskFull

OTHER_OUTPUT = "Make room, or give --output a place on another disk."
_NEARLY_FULL = 16 * 2**20  # A program that fails takes its scratch files with it, which frees a little.


@contextmanager
def writing(folder: Path, way_out: str) -> Iterator[None]:
    """Around work that writes there. Of nested ones, the innermost names the disk."""
    try:
        yield
    except DiskFull:
        raise
    except Exception as error:
        if _tells_of_full_disk(error):
            raise DiskFull(folder, way_out) from error
        raise


def check_room(folder: Path) -> None:
    """After a failure that gives no cause."""
    if folder.is_dir() and shutil.disk_usage(folder).free < _NEARLY_FULL:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(folder))


def _tells_of_full_disk(error: BaseException | None) -> bool:
    """Native libraries give only the system's words for it, and torch raises an error of its own on top."""
    while error:
        if getattr(error, "errno", None) in FULL_DISK or any(os.strerror(each) in str(error) for each in FULL_DISK):
            return True
        error = error.__cause__ or error.__context__
    return False
