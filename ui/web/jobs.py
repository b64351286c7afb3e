"""Long work for a page. It runs in a thread of its own, so it neither waits for the browser nor outlives it."""

import threading
import time
from collections.abc import Callable, Iterator

from runtime import IngotError

REDRAW_SECONDS = 0.1  # Drawing takes cores from the model, so it is not done for every token.


class _Stopped(Exception):
    pass


class Job:
    def __init__(self, work: Callable[["Job"], object]) -> None:
        self.activity = ""  # What it is doing, until it has something better to show.
        self.warnings: list[str] = []
        self.error: str | None = None
        self.was_stopped = False
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, args=[work], daemon=False)
        self._thread.start()

    @property
    def is_running(self) -> bool:
        return self._thread.is_alive()

    def report(self, line: str = "") -> None:
        """The work calls this often, since it is also where a stop takes effect."""
        if self._stop.is_set() or not threading.main_thread().is_alive():
            raise _Stopped
        if line.startswith("warning: "):
            self.warnings.append(line.removeprefix("warning: "))
        elif line and "0.00B /" not in " ".join(line.split()):  # The downloader draws bars even with nothing to do.
            self.activity = line

    def stop(self) -> None:
        self._stop.set()

    def end(self) -> None:
        self.stop()
        self._thread.join()

    def frames(self) -> Iterator[None]:
        """Each time that the page should be drawn while the work runs. A page that is slow to draw gets fewer."""
        try:
            self._thread.join(REDRAW_SECONDS / 2)
            while self.is_running:
                began = time.monotonic()
                yield
                self._thread.join(min(max(REDRAW_SECONDS, 2 * (time.monotonic() - began)), 1))
        finally:
            self.stop()

    def _run(self, work: Callable[["Job"], object]) -> None:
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
            self.activity = ""


class Worker:
    """A page's one job at a time."""

    def __init__(self) -> None:
        self.job: Job | None = None
        self._lock = threading.Lock()

    @property
    def is_busy(self) -> bool:
        return bool((job := self.job) and job.is_running)

    def start(self, work: Callable[[Job], object]) -> Job:
        with self._lock:
            if self.job:
                self.job.end()
            self.job = Job(work)
            return self.job

    def stop(self) -> None:
        if job := self.job:
            job.stop()
