"""What the two stand-in drivers share: compiling one, and reading its counts of calls."""

import ctypes
import shutil
import subprocess
from collections import Counter
from pathlib import Path

from runtime.system.errors import IngotError


def compile_library(source: Path, library: Path, *flags: str) -> Path:
    if not shutil.which("cc"):
        raise IngotError(f"{source.name} needs a C compiler, and there is no `cc` on the PATH.")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source, *flags], check=True)
    return library


class CountingDriver:
    """A driver that is loaded into this process, and exports `counter_name(index)` and `take_count(index)`."""

    def __init__(self, library: Path) -> None:
        self._library = ctypes.CDLL(str(library))
        self._library.counter_name.restype = ctypes.c_char_p
        self._library.take_count.restype = ctypes.c_uint64

    def take_calls(self) -> Counter[str]:
        """Return how often each function was called since the last time that this was asked."""
        calls, index = Counter[str](), 0
        while name := self._library.counter_name(index):
            calls[name.decode()] = self._library.take_count(index)
            index += 1
        return +calls  # Without the zeros.
