"""Gathers the prompt of `ingot generate` from its argument, its files and standard input."""

import math
import os
import select
import sys
import time
from collections.abc import Sequence
from contextlib import suppress

from runtime.system.errors import IngotError
from runtime.system.files import decode_text, read_text, user_path
from ui.terminal.output import tell

PATIENCE_SECONDS = 3
LONGEST = 32_000_000  # Characters of a file, or bytes of a pipe. Either may be endless.
_STDIN = 0


def read_prompt(argument: str | None, files: Sequence[str]) -> str:
    """Join the argument, the files and any piped text, in that order, with a blank line between them."""
    named = [each for each in files if each not in ("-", "/dev/stdin")]
    asks_for_stdin = argument == "-" or len(named) < len(files)
    parts = [None if argument == "-" else argument, *map(_read_file, named)]
    if asks_for_stdin or _has_piped_text():
        parts.append(_read_stdin())
    return "\n\n".join(filter(None, parts))


def _read_file(name: str) -> str:
    text = read_text(user_path(name), LONGEST + 1)
    if len(text) > LONGEST:
        raise _too_long(name)
    return text


def _has_piped_text() -> bool:
    """Tell whether stdin can be read at once. A parent process may leave it open and never write to it."""
    try:
        if os.isatty(_STDIN):
            return False
        if _is_readable(PATIENCE_SECONDS):
            os.read(_STDIN, 0)
            return True
    except OSError:  # nohup leaves it open only for writing.
        return False
    tell(
        f"warning: nothing came on standard input in {PATIENCE_SECONDS} seconds, so it is left out."
        " Give -f - to wait for it, or </dev/null to skip it."
    )
    return False


def _read_stdin() -> str:
    """Read to the end however long that takes, since a part of the text would get a wrong answer."""
    data = bytearray()
    has_told = os.isatty(_STDIN)
    while len(data) <= LONGEST:
        if not _is_readable(None if has_told else PATIENCE_SECONDS):
            tell("Waiting for the end of standard input.", faint=True)
            has_told = True
        elif more := os.read(_STDIN, 2**20):
            data += more
        else:
            return decode_text(bytes(data), "Standard input")
    raise _too_long("Standard input")


def _is_readable(seconds: float | None) -> bool:
    if sys.platform == "win32":  # It has `select` only for sockets.
        import _winapi
        import msvcrt

        deadline = time.monotonic() + (seconds or math.inf)
        with suppress(OSError):  # A file, a console or a pipe that has ended.
            while not _winapi.PeekNamedPipe(msvcrt.get_osfhandle(_STDIN))[0]:
                if time.monotonic() > deadline:
                    return False
                time.sleep(0.02)
        return True
    return bool(select.select([_STDIN], [], [], seconds)[0])


def _too_long(name: str) -> IngotError:
    return IngotError(f"{name} has more than {LONGEST // 10**6} MB, which is too much for a prompt. Give a part of it.")
