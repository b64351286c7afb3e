"""Finds this machine's processor architecture, features and usable cores."""

import math
import os
import platform
import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

from runtime.system import cgroups


def machine() -> str:
    name = platform.machine().lower()
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(name, name)


def cores() -> int:
    """Return how many cores this process can keep busy."""
    return quota() or _visible_cores()


def quota() -> int | None:
    """Return a container's CPU quota in whole cores, or None unless that is fewer than the process can see."""
    share = cgroups.cpu_quota()
    return math.ceil(share) if share and math.ceil(share) < _visible_cores() else None


def keep_to_quota() -> None:
    """Hold the threads of torch and NumPy to a container's CPU quota. Call it before either is imported."""
    if most := quota():
        os.environ.setdefault("OMP_NUM_THREADS", str(most))


def _visible_cores() -> int:
    """Count the cores that this process may run on. Two threads of one core are no faster than one."""
    if sys.platform == "linux":
        with suppress(OSError):
            folders = [Path(f"/sys/devices/system/cpu/cpu{each}/topology") for each in os.sched_getaffinity(0)]
            return len({(each / "thread_siblings_list").read_text() for each in folders})
        return os.cpu_count() or 1  # A sandbox may hide /sys, and the GPU pack has no psutil.
    import psutil

    return psutil.cpu_count(logical=False) or os.cpu_count() or 1


def tool(name: str) -> str:
    """Return the path of a program that comes with IREE's runtime."""
    ending = ".exe" * (sys.platform == "win32")
    return str(distribution("iree-base-runtime").locate_file(f"iree/_runtime_libs/{name}{ending}"))


@cache
def features() -> frozenset[str]:
    """Return the CPU's features in LLVM's names. IREE's probe also knows what the operating system has turned off."""
    words = subprocess.run([tool("iree-cpuinfo")], capture_output=True, text=True, check=True).stdout.split()
    found = {name for name, present in zip(words[::2], words[1::2], strict=True) if present == "1"}
    with suppress(OSError), open("/proc/cpuinfo", encoding="utf-8") as lines:  # The probe does not know AVX-VNNI.
        flags = next((each.split() for each in lines if each.startswith("flags")), [])
        found |= {"avxvnni"} if "avx_vnni" in flags else set()
    return frozenset(found)


def lacks(wanted_machine: str | None, wanted_features: Iterable[str]) -> set[str]:
    """Return what this processor is missing to run such code, or an empty set if it can."""
    return {str(wanted_machine)} if wanted_machine != machine() else set(wanted_features) - features()
