"""The exceptions that are meant for a user's eyes, and how commands show them."""

import atexit
import errno
import os
import re
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn, TextIO

from runtime.system import advice, pages

IREE_ERRORS = (ValueError, RuntimeError, IndexError)  # What IREE's bindings turn its statuses into.
FULL_DISK = (errno.ENOSPC, errno.EDQUOT)
OTHER_TEMP = "Make room, or set TMPDIR to a folder on another disk."
# How the loader, Python's threads, C++, torch and IREE say that they got no memory.
_NO_MEMORY = re.compile(
    r"failed to map segment|cannot map zero-fill|can't start new thread|bad_alloc|can(no|')t allocate memory"
    r"|out of memory",
    re.IGNORECASE,
)
_NEAR_LIMIT = 128 * 2**20  # Bytes. A thread's heap asks for this much at once.


class IngotError(Exception):
    """An error for the user to read. Its message names the cause and the way out."""


class BadRequest(IngotError):
    """A schema, a tool or a message is wrong. `param` is where the caller has it, and `code` is for a server."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param, self.code = param, code


class PromptTooLong(IngotError):
    """The prompt does not fit the context. Clients then shorten a chat, so the server gives this its own code."""


class TooLarge(IngotError):
    """The model or its cache does not fit the device, which says nothing against the build."""


class DiskFull(IngotError):
    def __init__(self, place: object, way_out: str) -> None:
        super().__init__(f"The disk that holds {place} is full. {way_out}")


class _Terminated(BaseException):
    """Raised on SIGTERM. It is no KeyboardInterrupt, which a chat takes as the end of one reply."""


def first_line(error: Exception | str) -> str:
    """Return the first line of a library's error, without the source location that IREE starts with."""
    return re.sub(r"\S+\.(c|cc|h):\d+: ", "", str(error).partition("\n")[0])[:300]


@contextmanager
def report_errors(to_parent: TextIO | None = None) -> Iterator[None]:
    """End a failing command with a short message and no traceback, unless the fault is a bug of ours."""

    def refuse(message: object) -> NoReturn:
        if to_parent:
            to_parent.buffer.write(os.fsencode(str(message)))
        sys.exit(1 if to_parent else f"error: {message}")

    was_in_command, advice.in_command = advice.in_command, True
    _open_closed_streams()
    no_memory = _no_memory_message()  # Made while there is memory for it.
    try:
        with _unwinding_on_sigterm():
            yield
            sys.stdout.flush()
    except BrokenPipeError:  # The reader has left, as `head` does.
        sys.exit(141)
    except IngotError as error:
        refuse(error)
    except OSError as error:
        if _NO_MEMORY.search(str(error)):
            refuse(no_memory)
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
    except SystemExit:
        raise
    except BaseException as error:  # Rust's panics are no Exception.
        if _is_out_of_memory(error):
            refuse(no_memory)
        raise
    finally:
        advice.in_command = was_in_command
        _drop_unwritable_output()


def exit_quietly() -> None:
    """Have nothing printed once Python has begun to take itself apart. Call it first thing in a process of our own.

    IREE's bindings would list each object that a stopped thread or an error still holds as "nanobind: leaked".
    """
    atexit.register(lambda: os.dup2(os.open(os.devnull, os.O_WRONLY), 2))


def _open_closed_streams() -> None:
    """Put the null device in place of a closed stdin, stdout or stderr.

    Otherwise the next file to be opened would take its descriptor, and get what libraries and children print.
    """
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            descriptor = os.open(os.devnull, os.O_RDWR)  # The lowest free one, which is the stream's own.
            os.set_inheritable(descriptor, True)
            setattr(sys, name, os.fdopen(descriptor, mode, encoding="utf-8", errors="replace", closefd=False))


def _drop_unwritable_output() -> None:
    """Discard what is buffered for a stream that has failed, or Python would complain of it again at exit."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def memory_limits() -> dict[str, int]:
    """Return the limits in bytes that this process has, by their option of `ulimit`."""
    if sys.platform == "win32":
        return {}
    import resource

    limits = {"-v": resource.getrlimit(resource.RLIMIT_AS)[0], "-d": resource.getrlimit(resource.RLIMIT_DATA)[0]}
    return {option: size for option, size in limits.items() if size != resource.RLIM_INFINITY}


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an error, and each that led to it."""
    while error:
        yield error
        error = error.__cause__ or error.__context__


def _no_memory_message() -> str:
    for option, size in memory_limits().items():
        return f"There is not enough memory: `ulimit {option}` allows {size // 10**6} MB. Raise that limit."
    return "There is not enough memory. Free some, or use a smaller model."


def _is_out_of_memory(error: BaseException) -> bool:
    """Tell whether an error came of a lack of memory. Close to a limit, libraries fail in any way at all."""
    if any(isinstance(each, MemoryError) or _NO_MEMORY.search(str(each)) for each in causes(error)):
        return True
    if not memory_limits():
        return False
    try:
        pages.anonymous(_NEAR_LIMIT).close()
    except (OSError, MemoryError):
        return True
    return False


@contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """Turn SIGTERM into an exception. By default the process would die at once, leaving children and partial files."""

    def unwind(*_: object) -> None:
        if not isinstance(sys.exception(), _Terminated | KeyboardInterrupt):  # Else it is tidying up already.
            raise _Terminated

    is_main = threading.current_thread() is threading.main_thread()
    is_ours = is_main and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    if is_ours:
        signal.signal(signal.SIGTERM, unwind)
    try:
        yield
    finally:
        if is_ours:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
