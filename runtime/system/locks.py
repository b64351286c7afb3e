"""Locks between processes. They are the operating system's, so a killed process holds none."""

import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

_RETRY_SECONDS = 0.02  # Windows has no way to wait for as long as it takes.


@contextmanager
def file_lock(path: Path, shared: bool = False, if_busy: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Hold the lock of a folder or a file, which is made if it is missing. It keeps other threads out too.

    `if_busy` is called before waiting for another holder. It can announce the wait, or raise to refuse it.
    """
    import portalocker  # Finding a cached build must not pay for this import.

    def try_lock() -> bool:
        try:
            portalocker.lock(descriptor, (portalocker.LOCK_SH if shared else portalocker.LOCK_EX) | portalocker.LOCK_NB)
        except portalocker.AlreadyLocked:
            return False
        except portalocker.LockException as error:
            raise error.__cause__ or error from None
        return True

    if sys.platform == "win32" and path.is_dir():  # It locks only files.
        path /= ".lock"
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR | os.O_CREAT, 0o666)
    try:
        if not try_lock():
            if_busy()
            while not try_lock():
                time.sleep(_RETRY_SECONDS)
        yield
    finally:
        os.close(descriptor)
