"""Long work, each piece in a thread of its own. It belongs to the app, so it goes on whatever a page does."""

import secrets
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from runtime import IngotError
from runtime.system.child import Progress, Watcher
from ui.web.wording import for_page

_KEPT_OUTCOMES = 3
_QUIET_SECONDS = 0.7  # Finding a cached build takes less, and is not worth a line that comes and goes.


class Stopped(Exception):
    pass


class Job:
    def __init__(self, work: Callable[["Job"], object], labels: Mapping[str, str], activity: str = "") -> None:
        """`labels` are the names that its errors give to options."""
        self.activity = Progress(activity)  # What it is doing, until it has something better to show.
        self.warnings: list[str] = []
        self.error: str | None = None
        self.was_stopped = False
        self._labels, self._stop = labels, threading.Event()
        self._thread = threading.Thread(target=self._run, args=[work], daemon=False)
        self._thread.start()

    @property
    def is_running(self) -> bool:
        return self._thread.is_alive()

    def raise_if_stopped(self) -> None:
        """End the work if it has been stopped. It must call this, or `report`, often."""
        if self._stop.is_set() or not threading.main_thread().is_alive():
            raise Stopped

    def report(self, progress: Progress) -> None:
        self.raise_if_stopped()
        if progress.text.startswith("warning: "):
            self.warn(progress.text.removeprefix("warning: "))
        elif progress.text:
            self.activity = progress._replace(text=for_page(progress.text, self._labels))

    def warn(self, text: str) -> None:
        self.warnings.append(for_page(text, self._labels))

    def stop(self) -> None:
        self._stop.set()

    def join(self, seconds: float | None = None) -> None:
        self._thread.join(seconds)

    def _run(self, work: Callable[["Job"], object]) -> None:
        try:
            work(self)
        except Stopped:
            self.was_stopped = True
        except (IngotError, OSError) as error:
            self.error = for_page(str(error), self._labels)
        except Exception:
            self.error = "Ingot has hit a fault of its own. The terminal that started it shows the details."
            raise
        finally:
            self.activity = Progress()


class Build(Job):
    """An export, which every page shows."""

    def __init__(self, model: str, export: Callable[[Watcher], Path], labels: Mapping[str, str]) -> None:
        self.id, self.model = secrets.token_hex(8), model
        self.folder: Path | None = None
        self.started = time.monotonic()
        super().__init__(lambda _: setattr(self, "folder", export(self.report)), labels, "Starting")


class Builds:
    """The builds that are running, and the last few outcomes that nobody has dismissed."""

    def __init__(self) -> None:
        self._builds: dict[str, Build] = {}
        self._lock = threading.Lock()

    def all(self) -> list[Build]:
        with self._lock:
            return list(self._builds.values())

    def shown(self) -> list[Build]:
        return [each for each in self.all() if time.monotonic() - each.started > _QUIET_SECONDS]

    def start(self, model: str, export: Callable[[Watcher], Path], labels: Mapping[str, str]) -> Build:
        with self._lock:
            ended = [each for each in self._builds.values() if not each.is_running]
            for each in [*ended[: 1 - _KEPT_OUTCOMES], *(each for each in ended if each.model == model)]:
                self._builds.pop(each.id, None)
            build = Build(model, export, labels)
            self._builds[build.id] = build
            return build

    def build_for(self, job: Job, model: str, export: Callable[[Watcher], Path]) -> Path:
        """Build on behalf of a job, which takes over the outcome. Stopping either one stops both."""
        build = self.start(model, export, {})
        try:
            while build.is_running:
                job.raise_if_stopped()
                build.join(0.05)
        finally:
            build.stop()
            build.join()
        if build.was_stopped:
            raise Stopped
        self.dismiss(build.id)
        job.warnings += build.warnings
        if not build.folder:
            raise IngotError(build.error)
        return build.folder

    def dismiss(self, key: str) -> None:
        """Cancel a build that is running, or stop showing one that has ended."""
        with self._lock:
            if (build := self._builds.get(key)) and build.is_running:
                build.stop()
            else:
                self._builds.pop(key, None)
