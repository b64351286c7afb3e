"""Locks between processes. They are the operating system's, so a killed process holds none."""

import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def file_lock(path: Path, shared: bool = False, if_busy: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Hold the lock of a folder or a file, which is made if it is missing. It keeps other threads out too.

    `if_busy` is called before waiting for another holder. It can announce the wait, or raise to refuse it.
    """
    kind = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR | os.O_CREAT, 0o666)
    try:
        try:
            fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            if_busy()
            fcntl.flock(descriptor, kind)
        yield
    finally:
        os.close(descriptor)
