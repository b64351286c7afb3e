"""The memory of processes, as Linux reports it."""

import re
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from runtime.system.errors import IngotError


def own_memory(process: int, field: str) -> int:
    """In bytes. `field` is one of /proc's, such as RssAnon."""
    found = re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{process}/status").read_text())
    return int(found[1]) * 1024 if found else 0


def memory(process: int, field: str) -> int:
    """With that of its children."""
    children = [each for path in Path(f"/proc/{process}/task").glob("*/children") for each in path.read_text().split()]
    return own_memory(process, field) + sum(memory(int(each), field) for each in children)


def watch(label: str, *arguments: object) -> tuple[str, int]:
    """Run Python and print a row. Gives its output, and the most memory that it and its children had resident."""
    began, private, resident = time.perf_counter(), 0, 0
    with subprocess.Popen([sys.executable, "-m", *map(str, arguments)], stdout=subprocess.PIPE, text=True) as process:
        while process.poll() is None:
            with suppress(OSError):
                private = max(private, memory(process.pid, "RssAnon"))
                resident = max(resident, memory(process.pid, "VmHWM"))
            time.sleep(0.05)
        output, _ = process.communicate()
    if process.returncode:
        raise IngotError(f"{label} failed. Its own message is above.")
    print(f"| {label} | {time.perf_counter() - began:.0f} s | {private / 1e9:.2f} GB | {resident / 1e9:.2f} GB |")
    return output.strip(), resident
