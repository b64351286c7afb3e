"""Finds out whether a fast GPU build is right on the device that it was made for."""

import signal
from contextlib import suppress
from pathlib import Path

from aot.progress import stopwatch
from runtime.format.builds import run_module
from runtime.format.manifest import Manifest
from runtime.system.errors import IngotError
from runtime.system.hardware import Hardware
from runtime.system.receipts import cached_check

_CRASHES = [each for each in signal.Signals if each.name in ("SIGSEGV", "SIGABRT", "SIGILL", "SIGFPE", "SIGBUS")]
_WINDOWS_CRASH = 0xC0000000  # And any exit status above it.
_MAX_BYTES_IN_SOFTWARE = 50_000_000  # Of weights. More would take minutes there, for a build that is meant for a GPU.


def fails_known_answer(folder: Path, device: Hardware, will_run: bool) -> bool:
    """Return whether it fails, which is remembered. One that cannot be tried, as for want of memory, does not.

    `will_run` tells that the build is about to run on the device, so that no time is lost in trying it.
    """
    manifest = Manifest.load(folder)
    if not will_run and device.is_software and sum(manifest.parameters.values()) > _MAX_BYTES_IN_SOFTWARE:
        return False

    def outcome() -> str:
        with stopwatch(f"Checking the known answer on {device.name}"):
            status, output = run_module("runtime.executor.trial", [str(folder.absolute()), device.address])
        if status and -status not in _CRASHES and status < _WINDOWS_CRASH:
            raise IngotError(output)
        return "passed" if output.endswith("passed\n") else "failed"

    with suppress(IngotError):
        return cached_check(outcome, "trial", manifest.checksum, device.name, device.details) == "failed"
    return False
