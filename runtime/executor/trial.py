"""Runs a build's known answer on a device, and prints `passed` or `failed`. If it cannot be tried, this fails.

It is a process of its own, since a faulty kernel can spoil a process's use of the GPU for good, or end it.
"""

import argparse
import logging
import sys
from pathlib import Path

from runtime.executor.device import open_devices
from runtime.executor.step import Step
from runtime.format.manifest import PAGE, Manifest
from runtime.system.errors import IngotError, TooLarge, report_errors


def passes(folder: Path, address: str) -> bool:
    manifest = Manifest.load(folder)
    devices = open_devices(manifest, address)
    try:
        Step(folder, manifest, devices, PAGE)
    except TooLarge:
        raise
    except IngotError:
        return False
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("device")
    options = parser.parse_args()
    logging.disable(logging.WARNING)  # Whoever runs the build afterwards gives any.
    with report_errors(sys.stdout):
        print("passed" if passes(options.build, options.device) else "failed")


if __name__ == "__main__":
    main()
