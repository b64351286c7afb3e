"""Finds out whether a fast GPU build is right on the devices that it was made for."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from aot.progress import stopwatch
from runtime.format.manifest import Manifest
from runtime.placement.trial import passes_known_answer
from runtime.system.errors import IngotError
from runtime.system.hardware import Hardware

_MAX_BYTES_IN_SOFTWARE = 50_000_000  # Of weights. More would take minutes there, for a build that is meant for a GPU.


def fails_known_answer(folder: Path, devices: Sequence[Hardware], will_run: bool) -> bool:
    """Return whether it fails. One that cannot be tried, as for want of memory, does not.

    `will_run` tells that the build is about to run on the devices, so that no time is lost in trying it.
    """
    is_large = sum(Manifest.load(folder).parameters.values()) > _MAX_BYTES_IN_SOFTWARE
    if is_large and not will_run and any(each.is_software for each in devices):
        return False
    with suppress(IngotError):
        return not passes_known_answer(folder, devices, stopwatch)
    return False
