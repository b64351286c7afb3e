"""A build's file that stays open while its model runs, and that refuses to be read once its contents have changed."""

import mmap
import os
import signal
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from runtime.system.digests import Digest, opened_sha256
from runtime.system.errors import IngotError

if sys.platform != "win32":
    import fcntl

_WRITER_SECONDS = 0.05  # For a program that has just opened the file to begin changing it.


class _State(NamedTuple):
    contents: tuple[int, int]  # The size and the modification time.
    metadata: tuple[int, ...]  # What else can move the change time: links, mode and owner.
    change_time: int


class BuildFile:
    """An open file of a build. It stays the same file even if its path is removed or given to another."""

    def __init__(self, path: Path, digest: Digest) -> None:
        self.path = path
        self.size, self.sha256 = digest["size"], digest["sha256"]
        self._file = path.open("rb", buffering=0)
        weakref.finalize(self, self._file.close)
        self._reading = threading.Lock()  # Of the file's position.
        self._state: _State | None = None
        self._is_intact = self._was_leased = False

    def check(self) -> None:
        """Raise unless the file has the contents that the manifest lists. It is hashed only if it may have changed."""
        status = os.fstat(self._file.fileno())
        metadata = (status.st_nlink, status.st_mode, status.st_uid, status.st_gid)
        state = _State((status.st_size, status.st_mtime_ns), metadata, status.st_ctime_ns)
        if state != self._state:
            last = self._state
            if not (last and state.contents == last.contents and state.metadata != last.metadata):
                with self._reading:
                    self._is_intact = status.st_size == self.size and opened_sha256(self._file) == self.sha256
            self._state = state
        if not self._is_intact:
            raise IngotError(
                f"{self.path} was changed while the model was loaded. Put the file back, or load the model again."
                " To replace a build that is in use, copy the new one to another folder."
            )

    def read_into(self, target: memoryview, start: int) -> None:
        """Fill `target` from the file. Call `check` before trusting what was read."""
        with self._reading:
            self._file.seek(start)
            while len(target) and (count := self._file.readinto(target[: 2**30])):
                target = target[count:]

    def map(self) -> mmap.mmap:
        """Map the whole file. Use the mapping only within `unchanged`."""
        return mmap.mmap(self._file.fileno(), self.size, access=mmap.ACCESS_READ)

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Keep writers waiting for the length of a block, and raise if the file changed before it or within it."""
        is_leased = self._lease()
        if self._was_leased and not is_leased:
            time.sleep(_WRITER_SECONDS)
            is_leased = self._lease()
        self._was_leased = is_leased
        try:
            self.check()
            yield
            if not is_leased:
                self.check()
        finally:
            if sys.platform == "linux" and is_leased:
                with suppress(OSError):  # Linux takes a lease back once a writer has waited 45 seconds.
                    fcntl.fcntl(self._file, fcntl.F_SETLEASE, fcntl.F_UNLCK)

    def _lease(self) -> bool:
        """Take a read lease, which makes a writer's `open` wait, and tell whether that worked.

        Without one, a file that is cut short under a running kernel kills the process with SIGBUS. Linux gives one to
        the file's owner and to root, on most local file systems, while nobody has the file open for writing.
        """
        if sys.platform == "linux":
            with suppress(OSError):
                # A waiting writer is announced by a signal. SIGIO, the default, would end the process.
                fcntl.fcntl(self._file, fcntl.F_SETSIG, signal.SIGURG)
                fcntl.fcntl(self._file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
                return True
        return False
