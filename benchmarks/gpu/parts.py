"""Runs each part of the report in a child process, so that a crash or a hang costs only that part."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from pkgutil import resolve_name
from tempfile import TemporaryDirectory
from typing import Any

Part = dict[str, Any]  # What it is, its `status`, and whatever its function returned.

FAILURES = ("wrong", "error", "timed out")
_LEAST_SECONDS = 3  # With less left, a part is not begun.
_LOG_CHARACTERS = 2000


class Runner:
    """Keeps parts within a budget, and tells `on_part` of each as it ends. Threads may share it."""

    def __init__(self, seconds: float, environment: Mapping[str, str], on_part: Callable[[Part], None]) -> None:
        self.seconds, self._began = seconds, time.monotonic()
        self._environment, self._on_part = environment, on_part
        self._lock, self._children = threading.Lock(), set[int]()

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._began

    def run(self, labels: Part, limit: float, function: str, **arguments: object) -> Part:
        """Call `module:function` in a child, for at most `limit` seconds. An argument may be a Path, or plain JSON."""
        began = self.elapsed
        if (left := self.seconds - began) < _LEAST_SECONDS:
            return self.skip(labels, "No time was left.")
        outcome = self._child(min(limit, left), function, arguments)
        if outcome["status"] == "timed out" and left < limit:
            outcome = {"status": "skipped", "reason": "The report's time ran out."}
        elif outcome["status"] == "error" and not self.seconds:
            outcome = {"status": "skipped", "reason": "The report was stopped."}
        return self._record(labels | outcome | {"seconds": round(self.elapsed - began, 1)})

    def skip(self, labels: Part, reason: str) -> Part:
        return self._record(labels | {"status": "skipped", "reason": reason})

    def stop(self) -> None:
        """End the children, and begin no more."""
        self.seconds = 0
        for each in list(self._children):
            _kill(each)

    def _record(self, part: Part) -> Part:
        with self._lock:
            self._on_part(part)
        return part

    def _child(self, limit: float, function: str, arguments: Mapping[str, object]) -> Part:
        with TemporaryDirectory() as folder, Path(folder, "log").open("w+", errors="replace") as log:
            result, given = Path(folder, "result"), json.dumps(arguments, default=lambda path: {"path": str(path)})
            command = [sys.executable, "-X", "faulthandler", "-m", __name__, function, given, str(result)]
            streams: dict[str, Any] = dict(stdin=subprocess.DEVNULL, stdout=log, stderr=log)
            child = subprocess.Popen(command, env=self._environment, process_group=0, **streams)
            self._children.add(child.pid)
            try:
                status = child.wait(limit)
                if not status and result.exists():
                    return dict(json.loads(result.read_text()))
                ending = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
                outcome = {"status": "error", "reason": f"It {ending}."}
            except subprocess.TimeoutExpired:
                outcome = {"status": "timed out", "reason": f"It took over {limit:.0f} seconds."}
            finally:
                _kill(child.pid)
                self._children.remove(child.pid)
                with suppress(subprocess.TimeoutExpired):  # A process that is stuck in a driver may never end.
                    child.wait(5)
            log.seek(0)
            return outcome | {"log": log.read()[-_LOG_CHARACTERS:]}


def _kill(group: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        if sys.platform == "win32":  # It has no groups.
            os.kill(group, signal.SIGTERM)
        else:
            os.killpg(group, signal.SIGKILL)


def _serve(function: str, given: str, result: str) -> None:
    arguments = json.loads(given, object_hook=lambda each: Path(each["path"]) if [*each] == ["path"] else each)
    try:
        text = json.dumps({"status": "ok", **(resolve_name(function)(**arguments) or {})}, allow_nan=False)
    except (Exception, SystemExit) as error:
        log = traceback.format_exc()[-_LOG_CHARACTERS:]
        text = json.dumps({"status": "error", "reason": str(error) or repr(error), "log": log})
    Path(result).write_text(text)
    os._exit(0)  # Closing a device takes time, and can hang.


if __name__ == "__main__":
    _serve(*sys.argv[1:])
