"""Tells a full disk from other failures, in whatever words a library reports it, and spells sizes."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from runtime.system.errors import FULL_DISK, DiskFull, causes

OTHER_OUTPUT = "Make room, or give --output a place on another disk."
_NEARLY_FULL = 16 * 2**20  # A program that fails takes its scratch files with it, which frees a little.


def readable_size(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


@contextmanager
def writing(folder: Path, way_out: str) -> Iterator[None]:
    """Turn a full disk during the block into a DiskFull that names `folder`. Of nested blocks, the innermost wins."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, DiskFull) and any(map(_is_full_disk, causes(error))):  # torch wraps such errors.
            raise DiskFull(folder, way_out) from error
        raise


def check_room(folder: Path) -> None:
    """Raise ENOSPC if the folder's disk is nearly full. Call it after a failure that gives no cause."""
    if folder.is_dir() and shutil.disk_usage(folder).free < _NEARLY_FULL:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(folder))


def _is_full_disk(error: BaseException) -> bool:
    """Tell a full disk by its errno or by the system's words, which are all that native libraries give."""
    return getattr(error, "errno", None) in FULL_DISK or any(os.strerror(each) in str(error) for each in FULL_DISK)
