"""Draws a reply in a terminal as Markdown while it streams. A finished block is printed once, and the last redrawn."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import dropwhile

from markdown_it import MarkdownIt
from rich.console import Console
from rich.live import Live
from rich.markdown import Markdown
from rich.segment import Segment, SegmentLines

_REDRAW_SECONDS = 0.05
_PARSER = MarkdownIt("js-default").disable("image")  # Rich's own would hide whatever looks like HTML.


@contextmanager
def live_markdown() -> Iterator[Callable[[str], None]]:
    """Yield a function that takes each piece of the reply."""
    console = Console()
    text = ""  # What has not been printed for good.
    due = 0.0

    def write(piece: str) -> None:
        nonlocal text, due
        text += piece
        if (began := time.monotonic()) < due:
            return
        last_block = max((each.map[0] for each in _PARSER.parse(text) if each.map and not each.level), default=0)
        if last_block:
            *finished, text = text.split("\n", last_block)
            console.print(SegmentLines([*_lines(console, "\n".join(finished)), []], new_lines=True), end="")
        # What has scrolled off the screen could not be erased again.
        live.update(SegmentLines(_lines(console, text)[2 - max(console.height, 3) :], new_lines=True), refresh=True)
        due = began + max(_REDRAW_SECONDS, 10 * (time.monotonic() - began))

    try:
        with Live(console=console, auto_refresh=False, transient=True) as live:
            yield write
    finally:
        console.print(SegmentLines(_lines(console, text), new_lines=True), end="")


def _lines(console: Console, text: str) -> list[list[Segment]]:
    page = Markdown("", code_theme="ansi_dark", hyperlinks=False)
    page.parsed = _PARSER.parse(text)
    for token in (child for each in page.parsed for child in each.children or ()):
        token.type = token.type.replace("softbreak", "hardbreak")  # A poem keeps its lines.
    lines = console.render_lines(page, pad=False)
    return list(dropwhile(lambda line: not "".join(each.text for each in line).strip(), lines))
