"""Progress on stderr: live in a terminal, an occasional update in a log."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from tqdm import tqdm


def _interval() -> float:
    return 0.5 if sys.stderr.isatty() else 15


def bar(label: str, total_bytes: int) -> "tqdm[NoReturn]":
    return tqdm(desc=label, total=total_bytes, unit="B", unit_scale=True, mininterval=_interval())


@contextmanager
def stopwatch(label: str) -> Iterator[None]:
    """For a stage that cannot tell how far it is."""
    done = threading.Event()
    with tqdm(desc=label, bar_format="{desc}: {elapsed}") as line:

        def tick() -> None:
            while not done.wait(_interval()):
                line.refresh()

        ticker = threading.Thread(target=tick, daemon=True)
        ticker.start()
        try:
            yield
        finally:
            done.set()
            ticker.join()
