"""What this machine's processor can run, and how a thread shares it with IREE's workers."""

import os
import platform
import subprocess
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from importlib.metadata import distribution


def machine() -> str:
    name = platform.machine().lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(name, name)


def tool(name: str) -> str:
    """The path of a program that comes with IREE's runtime."""
    return str(distribution("iree-base-runtime").locate_file(f"iree/_runtime_libs/{name}"))


@cache
def features() -> frozenset[str]:
    """In LLVM's names. IREE's own probe also knows what the operating system has switched off."""
    words = subprocess.run([tool("iree-cpuinfo")], capture_output=True, text=True, check=True).stdout.split()
    return frozenset(name for name, present in zip(words[::2], words[1::2], strict=True) if present == "1")


def lacks(wanted_machine: str | None, wanted_features: Iterable[str]) -> set[str]:
    """What this processor is missing to run such code; empty if it can."""
    return {str(wanted_machine)} if wanted_machine != machine() else set(wanted_features) - features()


def call_politely(function: Callable[..., object], *arguments: object) -> None:
    """As a batch thread, which Linux never lets push another off its core on waking.

    In IREE 3.14, a caller that does so to the worker that woke it spins until its time slice ends, waiting for that
    very worker. With a worker on each core, that costs a millisecond for each call.
    """
    is_changed = False
    try:
        with suppress(AttributeError, OSError):
            if is_changed := os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        function(*arguments)
    finally:
        if is_changed:
            with suppress(OSError):
                os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))
