"""Tries a build's known answer in another process, and remembers the outcome."""

import signal
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from runtime.format.builds import run_module
from runtime.format.manifest import Manifest
from runtime.system.errors import IngotError
from runtime.system.hardware import Hardware, addresses_of
from runtime.system.receipts import cached_check

_CRASHES = [each for each in signal.Signals if each.name in ("SIGSEGV", "SIGABRT", "SIGILL", "SIGFPE", "SIGBUS")]
_WINDOWS_CRASH = 0xC0000000  # And any exit status above it.


def passes_known_answer(
    folder: Path, devices: Sequence[Hardware], announce: Callable[[str], AbstractContextManager[object]] = nullcontext
) -> bool:
    """Return whether it passes on the devices of its ranges. If it cannot be tried, as for want of memory, raise."""

    def outcome() -> str:
        with announce(f"Checking the known answer on {' and '.join(dict.fromkeys(each.name for each in devices))}"):
            status, output = run_module("runtime.executor.trial", [str(folder.absolute()), addresses_of(devices)])
        if status and -status not in _CRASHES and status < _WINDOWS_CRASH:
            raise IngotError(output or "Its trial was killed. Is there enough free memory?")
        return "passed" if output.endswith("passed\n") else "failed"

    facts = (fact for each in devices for fact in (each.name, each.details))
    return cached_check(outcome, "trial", Manifest.load(folder).checksum, *facts) == "passed"
