"""Runs a child process, and can follow the progress that it draws on stderr."""

import os
import re
import select
import subprocess
import termios
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress

# It gets each line as it is drawn, or "" a few times a second. By raising, it ends the child.
Watcher = Callable[[str], None]

_CURSOR_MOVES = re.compile(rb"\x1b\[[0-9;?]*[A-Za-z]")


def run(command: Sequence[str], environment: Mapping[str, str], watch: Watcher | None) -> tuple[int, str]:
    """Gives the exit status and stdout. That is a pipe, so that a child can still tell of a full disk."""
    with ExitStack() as stack:
        screen, stderr = None, None
        if watch:  # Progress bars, the downloader's too, are live only in a terminal.
            screen, stderr = os.openpty()
            stack.callback(os.close, screen)
            termios.tcsetwinsize(stderr, (24, 200))
        try:
            child = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=stderr, env=environment
            )
        finally:
            if stderr is not None:
                os.close(stderr)
        assert child.stdout
        stack.enter_context(child.stdout)
        stack.callback(_end, child)
        output = _follow(screen, child.stdout.fileno(), watch) if watch and screen is not None else b""
        output += child.stdout.read()
        return child.wait(), os.fsdecode(output)


def _follow(screen: int, stdout: int, watch: Watcher) -> bytes:
    """Gives what came on stdout meanwhile, since a full pipe would stall the child."""
    output, sources = b"", [screen, stdout]
    while True:
        drawn, ready = b"", select.select(sources, [], [], 0.2)[0]
        if stdout in ready:
            output += (more := os.read(stdout, 65536))
            sources = sources if more else [screen]
        if screen in ready:
            with suppress(OSError):  # How Linux says that the child has gone.
                drawn = os.read(screen, 65536)
            if not drawn:
                return output
        for line in re.split(rb"[\r\n]+", _CURSOR_MOVES.sub(b"", drawn)):
            watch(line.decode(errors="replace").strip())


def _end(child: subprocess.Popen[bytes]) -> None:
    """SIGTERM lets it end its own children and tidy up. In a background job, it would ignore an interrupt."""
    with suppress(subprocess.TimeoutExpired):
        child.wait(0.25)  # Ctrl-C may have reached it already.
    child.terminate()
    with suppress(subprocess.TimeoutExpired):
        child.wait(3)
    child.kill()
    child.wait()
