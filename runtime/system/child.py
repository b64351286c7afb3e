"""Runs a child process, and can follow the progress that it reports on stderr."""

import json
import os
import subprocess
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from threading import Thread
from typing import IO, NamedTuple

JSON_PROGRESS = "INGOT_JSON_PROGRESS"  # It is set for a watched child, which then writes each bar as lines of JSON.


class Progress(NamedTuple):
    """A line of a child's stderr: a plain message, or a bar's state as a JSON object with these fields."""

    text: str = ""
    fraction: float | None = None  # How much is done, from 0 to 1, if that is known.


# It gets each line, or an empty one a few times a second. By raising, it ends the child.
Watcher = Callable[[Progress], None]


def run(command: Sequence[str], environment: Mapping[str, str], watch: Watcher | None) -> tuple[int, str]:
    """Return the child's exit status and stdout. That is a pipe, so that a child can still report a full disk."""
    environment = {**environment, JSON_PROGRESS: "1"} if watch else environment
    pipe, stderr = subprocess.PIPE, subprocess.PIPE if watch else None
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=pipe, stderr=stderr, env=environment) as child:
        try:
            output = _follow(child, watch) if watch else child.communicate()[0]
            return child.wait(), os.fsdecode(output)
        finally:
            _terminate(child)


def _follow(child: subprocess.Popen[bytes], watch: Watcher) -> bytes:
    """Pass stderr's lines to `watch`, and return stdout. Both are read as they come, since a full pipe would block."""
    lines, output = SimpleQueue[bytes | None](), list[bytes]()

    def read_lines(pipe: IO[bytes]) -> None:
        with pipe:
            for line in pipe:
                lines.put(line)
        lines.put(None)

    def read_output(pipe: IO[bytes]) -> None:
        with pipe:
            output.append(pipe.read())
        lines.put(None)

    Thread(target=read_lines, args=[child.stderr], daemon=True).start()
    Thread(target=read_output, args=[child.stdout], daemon=True).start()
    child.stdout = child.stderr = None  # Closing one would wait for its thread, and so for any child of the child.
    for _ in range(2):
        while (line := _next_line(lines)) is not None:
            watch(_parse(line.decode(errors="replace").strip()))
    return output[0]


def _next_line(lines: SimpleQueue[bytes | None]) -> bytes | None:
    """Return the next line, an empty one after a short silence, or None at the end of a pipe."""
    with suppress(Empty):
        return lines.get(timeout=0.2)
    return b""


def _parse(line: str) -> Progress:
    with suppress(ValueError, TypeError):
        return Progress(**json.loads(line))
    return Progress(line)


def _terminate(child: subprocess.Popen[bytes]) -> None:
    """Send SIGTERM, which lets it end its own children and clean up. In a background job it would ignore SIGINT."""
    with suppress(subprocess.TimeoutExpired):
        child.wait(0.25)  # Ctrl-C may have reached it already.
    child.terminate()
    with suppress(subprocess.TimeoutExpired):
        child.wait(3)
    child.kill()
    child.wait()
