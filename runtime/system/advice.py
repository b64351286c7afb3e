"""Words advice for whoever will read it: the user of a command, or a programmer who called the Python API."""

from collections.abc import Iterable
from difflib import get_close_matches

in_command = False  # Whether this process is one of our commands, or a server that one has started.


def option(name: str) -> str:
    """Return an option as its reader would type it: `--cache-slots`, or `cache_slots`."""
    return f"--{name.replace('_', '-')}" if in_command else name


def did_you_mean(given: str, known: Iterable[str]) -> str:
    """Return a question that names the closest of the known names, with a space before it, or else nothing."""

    def plain(name: str) -> str:
        return "".join(filter(str.isalnum, name[:200].lower()))

    by_plain = {plain(each): each for each in known}
    close = [each for each in by_plain if each == plain(given)] or [
        *get_close_matches(plain(given), by_plain, n=1, cutoff=0.75),
        *(each for each in by_plain if len(plain(given)) > 2 and plain(given) in each),
    ]
    names = [by_plain[each] for each in dict.fromkeys(close)][:3]
    return f" Did you mean {' or '.join(names)}?" if names else ""
