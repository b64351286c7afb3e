"""Progress on stderr: live bars in a terminal, an occasional update in a log, and JSON lines for a watching parent."""

import json
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NoReturn

from runtime.system.child import JSON_PROGRESS, Progress

if TYPE_CHECKING:  # Finding a cached build must not pay for this import.
    from tqdm import tqdm


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def bar(label: str, total_bytes: int) -> "tqdm[NoReturn]":
    return _new_bar(label, total=total_bytes, unit="B", unit_scale=True)


def counter(label: str, total: int, done: int = 0, unit: str = "it") -> "tqdm[NoReturn]":
    return _new_bar(label, total=total, initial=done, unit=unit)


@contextmanager
def clock(label: str, seconds: float) -> Iterator[Callable[[float, str], None]]:
    """Show a stage that has a time budget. Yields a function that takes the seconds spent and a remark."""
    layout = "{desc}: {percentage:3.0f}%|{bar}| {n:.0f} of {total:.0f} s{postfix}"
    with _new_bar(label, total=seconds, bar_format=layout, miniters=0) as line:

        def show(spent: float, remark: str) -> None:
            line.set_postfix_str(remark, refresh=False)
            line.update(min(spent, seconds) - line.n)

        yield show


@contextmanager
def stopwatch(label: str) -> Iterator[None]:
    """Show the elapsed time of a stage that cannot tell how far it is."""
    done = threading.Event()
    with _new_bar(label, bar_format="{desc}: {elapsed}") as line:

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


def json_tqdm() -> Any:
    """Return a tqdm class that writes `Progress` lines if a parent is watching, or else None, as `tqdm_class` takes."""
    if JSON_PROGRESS not in os.environ:
        return None
    from tqdm import tqdm

    class JsonTqdm(tqdm):
        def display(self, msg: str | None = None, pos: int | None = None) -> None:
            if msg == "" or (self.unit == "B" and not self.n):  # The downloader makes bars even with nothing to do.
                return
            layout = "{desc}: {n_fmt}/{total_fmt} [{elapsed}<{remaining}, {rate_fmt}]"
            state = self.format_dict
            state.update(bar_format=layout if self.total else "{desc}: {elapsed}", prefix=self.desc.rstrip(": "))
            progress = Progress(self.format_meter(**state), min(self.n / self.total, 1) if self.total else None)
            try:
                sys.stderr.write(json.dumps(progress._asdict()) + "\n")  # One write, since downloads have threads.
            except OSError:  # The parent was killed. An error here would leave tqdm's lock held for ever.
                os.kill(os.getpid(), signal.SIGTERM)

    return JsonTqdm


def download_bar(name: str | None) -> Any:
    """Return a `tqdm_class` for the hub's client: one bar for the file of this name, or none at all."""
    from tqdm import tqdm

    class DownloadBar(json_tqdm() or tqdm):  # type: ignore[misc]
        def __init__(self, *iterable: Any, total: int | None = None, initial: int = 0, **_: Any) -> None:
            options = dict(unit="B", unit_scale=True, mininterval=_interval(), disable=not name)
            super().__init__(*iterable, desc=f"Downloading {name}", total=total, initial=initial, **options)

        def update_transfer(self, *_: Any, **__: Any) -> None:
            """Do nothing. Without this method, the client would draw a second bar for the network's bytes."""

        set_transfer_postfix_str = set_postfix_str = update_transfer

    return DownloadBar


def _new_bar(label: str, **options: Any) -> "tqdm[NoReturn]":
    from tqdm import tqdm

    return (json_tqdm() or tqdm)(desc=label, mininterval=_interval(), **options)


def _interval() -> float:
    return 0.5 if sys.stderr.isatty() or JSON_PROGRESS in os.environ else 15
