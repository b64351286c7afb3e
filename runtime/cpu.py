"""What this machine's processor can run."""

import platform
import subprocess
from collections.abc import Iterable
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
