"""The one exception that is meant for a user's eyes, and how commands show it."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn, TextIO

IREE_ERRORS = (ValueError, RuntimeError, IndexError)  # What IREE's bindings turn its statuses into.


class IngotError(Exception):
    """A refusal. Its message names the cause and the way out."""


class PromptTooLong(IngotError):
    """Clients shorten a chat when they are told of this, so the server gives it a code of its own."""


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
        yield
    except BrokenPipeError:  # The reader has left, as `head` does. Python would complain again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (IngotError, OSError) as error:
        refuse(error)
    except ModuleNotFoundError as error:
        refuse(f"this needs {error.name}, which is not installed. Install Ingot with all its dependencies.")
    except KeyboardInterrupt:
        sys.exit(130)
