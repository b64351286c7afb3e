"""Runs a page's long work in a thread of its own, which neither waits for the browser nor outlives it."""

import threading
import time
from collections.abc import Callable, Iterator

from runtime import IngotError
from runtime.system.child import Progress

REDRAW_SECONDS = 0.1  # Drawing takes cores from the model, so it is not done for every token.


class _Stopped(Exception):
    pass


class PageJob:
    def __init__(self, work: Callable[["PageJob"], object]) -> None:
        self.activity = Progress()  # What it is doing, until it has something better to show.
        self.warnings: list[str] = []
        self.error: str | None = None
        self.was_stopped = False
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, args=[work], daemon=False)
        self._thread.start()

    @property
    def is_running(self) -> bool:
        return self._thread.is_alive()

    def raise_if_stopped(self) -> None:
        """End the work if it has been stopped. It must call this, or `report`, often."""
        if self._stop.is_set() or not threading.main_thread().is_alive():
            raise _Stopped

    def report(self, progress: Progress) -> None:
        self.raise_if_stopped()
        if progress.text.startswith("warning: "):
            self.warnings.append(progress.text.removeprefix("warning: "))
        elif progress.text:
            self.activity = progress

    def stop(self) -> None:
        self._stop.set()

    def end(self) -> None:
        self.stop()
        self._thread.join()

    def frames(self) -> Iterator[None]:
        """Yield each time that the page should be drawn while the work runs. A page that is slow to draw gets fewer."""
        try:
            self._thread.join(REDRAW_SECONDS / 2)
            while self.is_running:
                began = time.monotonic()
                yield
                self._thread.join(min(max(REDRAW_SECONDS, 2 * (time.monotonic() - began)), 1))
        finally:
            self.stop()

    def _run(self, work: Callable[["PageJob"], object]) -> None:
        try:
            work(self)
        except _Stopped:
            self.was_stopped = True
        except (IngotError, OSError) as error:
            self.error = str(error)
        except Exception:
            self.error = "Ingot has hit a fault of its own. The terminal that started it shows the details."
            raise
        finally:
            self.activity = Progress()


class JobRunner:
    """Runs one job at a time. Starting another ends the last."""

    def __init__(self) -> None:
        self.job: PageJob | None = None
        self._lock = threading.Lock()

    def start(self, work: Callable[[PageJob], object]) -> PageJob:
        with self._lock:
            if self.job:
                self.job.end()
            self.job = PageJob(work)
            return self.job

    def stop(self) -> None:
        if job := self.job:
            job.stop()
