"""Files and folders appear whole or not at all, and locks keep writers apart."""

import errno
import os
import signal
import sys
import threading

import pytest

from runtime.system import atomic
from runtime.system.atomic import atomic_dir, atomic_remove, atomic_write, remove_partials
from runtime.system.locks import file_lock
from tests.conftest import run


def write(writer, path, text, then=lambda: None):
    with writer(path) as partial:
        content(writer, partial).write_text(text)
        then()


def content(writer, path):
    return path / "file" if writer is atomic_dir else path


def fill_disk(*_):
    raise OSError(errno.ENOSPC, "No space left")


both = pytest.mark.parametrize("writer", [atomic_write, atomic_dir])


@both
@pytest.mark.parametrize("name", ["out", "界" * 85, "[a]*"])
def test_the_old_contents_stay_until_the_new_are_whole(writer, name, tmp_path):
    seen, path = [], tmp_path / name
    write(writer, path, "old", lambda: seen.append(path.exists()))
    write(writer, path, "new", lambda: seen.append(content(writer, path).read_text()))
    assert [*seen, content(writer, path).read_text()] == [False, "old", "new"]
    assert list(tmp_path.iterdir()) == [path]
    atomic_remove(path)
    assert list(tmp_path.iterdir()) == []


@both
@pytest.mark.parametrize("step", ["write", "sync", "rename"])
def test_a_full_disk_loses_nothing_and_leaves_nothing(writer, step, tmp_path, monkeypatch):
    write(writer, path := tmp_path / "out", "old")

    def replace(source, target, real=os.replace):
        return fill_disk() if target == path and content(writer, source).read_text() == "new" else real(source, target)

    if step != "write":
        monkeypatch.setattr(atomic.os, *{"sync": ("fsync", fill_disk), "rename": ("replace", replace)}[step])
    with pytest.raises(OSError, match="No space"):
        write(writer, path, "new", fill_disk if step == "write" else lambda: None)
    assert content(writer, path).read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


@both
def test_a_kill_loses_nothing_and_its_leftovers_can_be_removed(writer, tmp_path):
    write(writer, path := tmp_path / "out", "old")
    (kept := tmp_path / "out.partial-kept").mkdir()
    script = f"""import os, pathlib, sys, runtime.system.atomic as atomic
with atomic.{writer.__name__}(pathlib.Path(sys.argv[1])) as partial:
    partial.touch()
    os.kill(os.getpid(), 9)"""
    assert run([sys.executable, "-c", script, path]).returncode == -signal.SIGKILL
    assert len(list(tmp_path.iterdir())) == 3
    remove_partials(path)
    assert sorted(tmp_path.iterdir()) == [path, kept]
    assert content(writer, path).read_text() == "old"


def test_a_folder_that_resumes_outlasts_a_failure(tmp_path):
    path, kept = tmp_path / "out", tmp_path / "kept"
    with pytest.raises(KeyboardInterrupt), atomic_dir(path, kept) as folder:  # noqa: PT012
        (folder / "first").touch()
        raise KeyboardInterrupt
    with atomic_dir(path, kept) as folder:
        (folder / "second").touch()
    assert sorted(each.name for each in tmp_path.rglob("*")) == ["first", "out", "second"]


@pytest.mark.parametrize("name", ["", "lock"])
def test_a_lock_is_shared_or_refused_or_waited_for(tmp_path, name):
    path, is_waiting, order = tmp_path / name, threading.Event(), []

    def wait():
        with file_lock(path, if_busy=is_waiting.set):
            order.append("waiter")

    with file_lock(path, shared=True), file_lock(path, shared=True, if_busy=fill_disk):
        with pytest.raises(OSError, match="No space"), file_lock(path, if_busy=fill_disk):
            order.append("refused")
        (waiter := threading.Thread(target=wait)).start()
        assert is_waiting.wait(30)
        order.append("holder")
    waiter.join()
    assert order == ["holder", "waiter"]
