"""Progress on stderr: live in a terminal, an occasional update in a log."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NoReturn

if TYPE_CHECKING:  # Finding a cached build must not pay for this import.
    from tqdm import tqdm


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def readable_size(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


def _interval() -> float:
    return 0.5 if sys.stderr.isatty() else 15


def bar(label: str, total_bytes: int) -> "tqdm[NoReturn]":
    from tqdm import tqdm

    return tqdm(desc=label, total=total_bytes, unit="B", unit_scale=True, mininterval=_interval())


def counter(label: str, total: int, done: int = 0, unit: str = "it") -> "tqdm[NoReturn]":
    from tqdm import tqdm

    return tqdm(desc=label, total=total, initial=done, unit=unit, mininterval=_interval())


@contextmanager
def clock(label: str, seconds: float) -> Iterator[Callable[[float, str], None]]:
    """For a stage with a time budget. It is told the seconds spent, and a remark."""
    from tqdm import tqdm

    layout = "{desc}: {percentage:3.0f}%|{bar}| {n:.0f} of {total:.0f} s{postfix}"
    with tqdm(desc=label, total=seconds, bar_format=layout, mininterval=_interval(), miniters=0) as line:

        def show(spent: float, remark: str) -> None:
            line.set_postfix_str(remark, refresh=False)
            line.update(min(spent, seconds) - line.n)

        yield show


@contextmanager
def stopwatch(label: str) -> Iterator[None]:
    """For a stage that cannot tell how far it is."""
    from tqdm import tqdm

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
