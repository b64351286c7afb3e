"""A shared folder or an object store, which holds plain copies of builds and deltas, and a node's copies of those."""

import fcntl
import hashlib
import json
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import fsspec
from fsspec.implementations.local import LocalFileSystem
from platformdirs import user_cache_path

from runtime.cluster.settings import Stored
from runtime.system.digests import Digest, file_sha256, find_fault
from runtime.system.errors import IngotError, first_line
from runtime.system.files import user_path

_LARGEST_INDEX = 64 * 2**20
_CHUNK = 16 * 2**20


def store_url(given: str) -> str:
    if "://" not in given:
        return f"file://{os.path.abspath(user_path(given))}"
    if (parts := urlsplit(given)).password or parts.query:
        raise IngotError("The store's URL holds a secret, which every node would see. Put it in their environment.")
    with _failing(f"Cannot use the store {given}"):
        fsspec.get_filesystem_class(parts.scheme)
    return given


def in_place(folder: Path, index: str) -> Stored:
    """`index` is the name of the file that lists the others' hashes."""
    return Stored(url=os.path.abspath(folder), sha256=file_sha256(folder / index))


def publish(folder: Path, index: str, store: str) -> Stored:
    """Only the files that the store lacks are copied. The index is the last."""
    sha256, names = file_sha256(folder / index), [*json.loads((folder / index).read_bytes())["files"], index]
    url = f"{store.rstrip('/')}/{sha256[:32]}"
    with _failing(f"Cannot copy {folder} to {store}"):
        files, there = fsspec.url_to_fs(url)
        if isinstance(files, LocalFileSystem):  # An object store would make a bucket of any misspelt name.
            files.makedirs(there, exist_ok=True)
        for name in names:
            if not (files.exists(copy := f"{there}/{name}") and files.size(copy) == (folder / name).stat().st_size):
                with (folder / name).open("rb") as source, files.open(copy, "wb") as target:
                    shutil.copyfileobj(source, target, _CHUNK)
    return Stored(url=url, sha256=sha256)


def fetch(stored: Stored, index: str, only: Collection[str] | None = None) -> Path:
    """A folder on this machine, with the index and all its files, or `only` some."""
    if "://" not in stored.url:
        if not (folder := Path(stored.url)).is_dir():
            raise IngotError(f"This node has no folder {folder}. Give --store a place that every node can read.")
        if in_place(folder, index) != stored:
            raise IngotError(f"{folder} has changed since the server was started. Start it again.")
        return folder
    folder = user_cache_path("ingot") / "fetched" / stored.sha256[:32]
    with _failing(f"Cannot copy {stored.url} to {folder}"):
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / ".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # The replicas of a node share one copy.
            if not ((folder / index).is_file() and file_sha256(folder / index) == stored.sha256):
                _download(stored, folder / index, stored.sha256, _LARGEST_INDEX)
            listed: dict[str, Digest] = json.loads((folder / index).read_bytes())["files"]
            for name, digest in listed.items():
                if name != Path(name).name:
                    raise ValueError(f"it lists {name!r}, which is not in its folder")
                if (only is None or name in only) and find_fault(folder, {name: digest}):
                    _download(stored, folder / name, digest["sha256"], digest["size"])
    return folder


def _download(stored: Stored, path: Path, sha256: str, most_bytes: int) -> None:
    """The file appears only if it is the right one."""
    url, part, seen = f"{stored.url}/{path.name}", path.with_name(".part"), hashlib.sha256()
    try:
        with fsspec.open(url, "rb", expand=False) as source, part.open("wb") as target:
            while target.tell() <= most_bytes and (chunk := source.read(_CHUNK)):
                seen.update(chunk)
                target.write(chunk)
        if seen.hexdigest() != sha256:
            raise IngotError(f"{url} is not the file that was put there. Delete it, and run `ingot serve` again.")
        part.replace(path)
    finally:
        part.unlink(missing_ok=True)


@contextmanager
def _failing(work: str) -> Iterator[None]:
    try:
        yield
    except IngotError:
        raise
    except Exception as error:  # Each store's library has errors of its own.
        cause = "there is no such file or bucket" if isinstance(error, FileNotFoundError) else first_line(error)
        advice = "" if isinstance(error, ImportError) else " Check the address, the credentials and the free space."
        raise IngotError(f"{work}: {cause.rstrip('.')}.{advice}") from None
