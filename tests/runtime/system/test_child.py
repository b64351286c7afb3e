"""A watched child reports its progress as data, and ends when its watcher raises."""

import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from aot import progress
from runtime.system import child
from runtime.system.child import Progress
from ui.web import markup

WORK = """
import sys
from aot import progress
progress.say("warning: {not JSON}")
with progress.counter("Layers", 4, done=1, unit="layer") as bar:
    bar.update(2)
with progress.stopwatch("Compiling"):
    print("a" * 99999, "[1]", sep="\\n", file=sys.stderr)
progress.json_tqdm()(desc="Nothing to download", total=0, unit="B").close()
with progress.json_tqdm()(desc="a|b.bin", total=2000, unit="B", unit_scale=True, bar_format="{l_bar}{bar}|") as bar:
    bar.update(1000)
print("done")
"""


def test_messages_and_bars_reach_the_watcher_and_the_page():
    seen = []
    assert child.run([sys.executable, "-c", WORK], os.environ, seen.append) == (0, "done\n")
    assert list(dict.fromkeys((text.split(" [")[0][:11], fraction) for text, fraction in seen if text)) == [
        *[("warning: {n", None), ("Layers: 1/4", 0.25), ("Layers: 3/4", 0.75)],
        *[("Compiling: ", None), ("a" * 11, None), ("[1]", None), ("a|b.bin: 1.", 0.5)],
    ]
    assert Progress("a" * 99999) in seen
    download = next(each for each in seen if each.fraction == 0.5)
    html = markup.progress(SimpleNamespace(warnings=[], error=None, activity=download))
    assert '<progress value="0.500">' in html
    assert "a|b.bin: 1.00k/2.00k [" in html


def test_with_no_watcher_tqdm_draws(capsys):
    assert progress.json_tqdm() is None
    progress.counter("Layers", 4, done=1).close()
    assert "Layers:  25%|" in capsys.readouterr().err


def test_a_silent_child_is_ended_by_its_watcher():
    pids = []

    def watch(line):
        if line.text:
            pids.append(int(line.text))
        elif pids:
            raise InterruptedError

    script = "import os, sys, time; print(os.getpid(), file=sys.stderr); time.sleep(600)"
    with pytest.raises(InterruptedError):
        child.run([sys.executable, "-Sc", script], os.environ, watch)
    assert not psutil.pid_exists(pids[0])


def test_a_last_line_without_a_newline_reaches_the_watcher():
    seen = []
    child.run([sys.executable, "-c", "import sys; sys.stderr.write('last')"], os.environ, seen.append)
    assert Progress("last") in seen


def test_a_watched_child_ends_when_its_parent_is_gone():
    script = "import time; from aot import progress\nwith progress.stopwatch('Working'): time.sleep(600)"
    environment = os.environ | {child.JSON_PROGRESS: "1"}
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE, env=environment) as orphan:
        try:
            assert b"Working" in orphan.stderr.readline()
            orphan.stderr.close()
            assert orphan.wait(30) == -signal.SIGTERM
        finally:
            orphan.kill()
