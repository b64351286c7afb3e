"""Runs a child process, and can follow the progress that it draws on stderr."""

import os
import re
import select
import signal
import subprocess
import tempfile
import termios
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress

# It gets each line as it is drawn, or "" a few times a second. By raising, it ends the child.
Watcher = Callable[[str], None]

_CURSOR_MOVES = re.compile(rb"\x1b\[[0-9;?]*[A-Za-z]")


def run(command: Sequence[str], environment: Mapping[str, str], watch: Watcher | None) -> tuple[int, str]:
    """Gives the exit status and stdout."""
    with ExitStack() as stack:
        output, screen, stderr = stack.enter_context(tempfile.TemporaryFile()), None, None
        if watch:  # Progress bars, the downloader's too, are live only in a terminal.
            screen, stderr = os.openpty()
            stack.callback(os.close, screen)
            termios.tcsetwinsize(stderr, (24, 200))
        try:
            child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=stderr, env=environment)
        finally:
            if stderr is not None:
                os.close(stderr)
        stack.callback(_end, child)
        if watch and screen is not None:
            _follow(screen, watch)
        status = child.wait()
        output.seek(0)
        return status, os.fsdecode(output.read())


def _follow(screen: int, watch: Watcher) -> None:
    while True:
        drawn = b""
        if select.select([screen], [], [], 0.2)[0]:
            with suppress(OSError):  # How Linux says that the child has gone.
                drawn = os.read(screen, 65536)
            if not drawn:
                return
        for line in re.split(rb"[\r\n]+", _CURSOR_MOVES.sub(b"", drawn)):
            watch(line.decode(errors="replace").strip())


def _end(child: subprocess.Popen[bytes]) -> None:
    """An interrupt lets it end its own children and tidy up."""
    with suppress(subprocess.TimeoutExpired):
        child.wait(0.25)  # Ctrl-C has reached it already, and a second one would cut the tidying short.
    child.send_signal(signal.SIGINT)
    with suppress(subprocess.TimeoutExpired):
        child.wait(3)
    child.kill()
    child.wait()
