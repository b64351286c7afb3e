"""Remembers the outcome of slow checks, under all the facts that it depends on. Losing one only repeats a check."""

import hashlib
from collections.abc import Callable
from contextlib import suppress

from platformdirs import user_cache_path


def cached_check(check: Callable[[], str], *facts: object) -> str:
    """Return `check()`, or its stored result if it has run with the same facts. If it raises, nothing is stored."""
    path = user_cache_path("ingot") / "receipts" / hashlib.sha256(repr(facts).encode()).hexdigest()[:32]
    with suppress(OSError, ValueError):
        if (text := path.read_text()).endswith("\n"):  # Else it was cut short.
            return text[:-1]
    outcome = check()
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(outcome + "\n")
    return outcome
