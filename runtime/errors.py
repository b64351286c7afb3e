"""The one exception that is meant for a user's eyes, and how commands show it."""

import errno
import os
import re
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn, TextIO

IREE_ERRORS = (ValueError, RuntimeError, IndexError)  # What IREE's bindings turn its statuses into.
FULL_DISK = (errno.ENOSPC, errno.EDQUOT)
OTHER_TEMP = "Make room, or set TMPDIR to a folder on another disk."


class IngotError(Exception):
    """A refusal. Its message names the cause and the way out."""


class PromptTooLong(IngotError):
    """Clients shorten a chat when they are told of this, so the server gives it a code of its own."""


class DiskFull(IngotError):
    def __init__(self, place: object, way_out: str) -> None:
        super().__init__(f"The disk that holds {place} is full. {way_out}")


class _Terminated(BaseException):
    """SIGTERM. It is no KeyboardInterrupt, which a chat takes as the end of one reply."""


def first_line(error: Exception | str) -> str:
    """Of a library's error, without the place in its source that IREE starts with."""
    return re.sub(r"\S+\.(c|cc|h):\d+: ", "", str(error).partition("\n")[0])[:300]


@contextmanager
def reported(to_parent: TextIO | None = None) -> Iterator[None]:
    """Ends a command with a short message and no traceback, unless the fault is a bug of ours."""

    def refuse(message: object) -> NoReturn:
        if to_parent:
            to_parent.buffer.write(os.fsencode(str(message)))
        sys.exit(1 if to_parent else f"error: {message}")

    try:
        with _unwinding_on_sigterm():
            yield
    except BrokenPipeError:  # The reader has left, as `head` does. Python would complain again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except IngotError as error:
        refuse(error)
    except OSError as error:
        if error.errno in FULL_DISK:
            refuse(DiskFull(error.filename or "the output", "Make room, and run the command again."))
        refuse(f"{error.strerror}. {OTHER_TEMP}" if "No usable temporary directory" in str(error) else error)
    except ModuleNotFoundError as error:
        refuse(f"this needs {error.name}, which is not installed. Install Ingot with all its dependencies.")
    except KeyboardInterrupt:
        sys.exit(130)
    except _Terminated:
        print("Stopped by SIGTERM.", end="" if to_parent else "\n", file=to_parent or sys.stderr)
        sys.exit(143)


@contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """By default the process would die at once, and leave its children running and its drafts on the disk."""

    def unwind(*_: object) -> None:
        if not isinstance(sys.exception(), _Terminated | KeyboardInterrupt):  # Else it is tidying up already.
            raise _Terminated

    is_main = threading.current_thread() is threading.main_thread()
    if is_ours := is_main and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, unwind)
    try:
        yield
    finally:
        if is_ours:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
