"""Exports in processes of their own, which a test can kill. They fork from one that has already imported torch."""

import multiprocessing
import os
import signal
import sys
from pathlib import Path

from aot.build import parts, pipeline
from aot.export import main

TARGET = ("--backend=vulkan", "--target=portable")  # It compiles fastest.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload([__name__])


def start(model, artifacts, log, die_after=None):
    """`die_after` is a function of aot.build. Once that has run, half of what it wrote is cut off."""
    process = _CONTEXT.Process(target=_export, args=(str(model), str(artifacts), log, die_after))
    process.start()
    return process


def _export(model, artifacts, log, die_after):
    def run_and_die(*arguments):
        stage(*arguments)
        for path in Path(artifacts).glob("*/*.partial-*/*/*"):
            if path.stat().st_nlink == 1:
                os.truncate(path, path.stat().st_size // 2)
        os.kill(os.getpid(), signal.SIGKILL)

    if die_after:
        stage = getattr(home_of(die_after), die_after)
        setattr(home_of(die_after), die_after, run_and_die)
    with open(log, "w", buffering=1) as sys.stdout:
        sys.stderr = sys.stdout
        main(["--model", model, *TARGET, "--artifacts", artifacts])


def home_of(stage):
    """The module that calls one of an export's stages."""
    return parts if stage == "compile_module" else pipeline
