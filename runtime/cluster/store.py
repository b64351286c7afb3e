"""A shared folder or an object store, which holds plain copies of builds and deltas, and a node's copies of those."""

import hashlib
import json
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import fsspec
from fsspec.implementations.local import LocalFileSystem

from runtime.cluster.settings import StoredFolder, StoredTenant
from runtime.cluster.upkeep import claim, fetched_folder, in_use
from runtime.format.delta import DELTA_FILE
from runtime.format.delta_check import check_fit
from runtime.format.delta_source import DeltaSource
from runtime.format.manifest import Manifest
from runtime.system.atomic import atomic_write, remove_partials
from runtime.system.digests import Digest, file_sha256, find_mismatch
from runtime.system.errors import IngotError, first_line
from runtime.system.files import user_path
from runtime.system.locks import file_lock

_MAX_INDEX_BYTES = 64 * 2**20
_CHUNK = 16 * 2**20


def store_url(given: str) -> str:
    if "://" not in given:
        return f"file://{os.path.abspath(user_path(given))}"
    parts = urlsplit(given)
    if parts.password or parts.query:
        raise IngotError("The store's URL holds a secret, which every node would see. Put it in their environment.")
    with _reporting(f"Cannot use the store {given}"):
        fsspec.get_filesystem_class(parts.scheme)
    return given


def in_place(folder: Path, index: str) -> StoredFolder:
    """Refer to a folder where it lies. `index` is the name of the file that lists the others' hashes."""
    return StoredFolder(url=os.path.abspath(folder), sha256=file_sha256(folder / index))


def publish(folder: Path, index: str, store: str, for_good: bool = False) -> StoredFolder:
    """Copy to the store the files that it lacks, the index last. Unless it is `for_good`, this process leases them."""
    sha256 = file_sha256(folder / index)
    names = [*json.loads((folder / index).read_bytes())["files"], index]
    url = f"{store.rstrip('/')}/{sha256[:32]}"
    with _reporting(f"Cannot copy {folder} to {store}"):
        files, there = fsspec.url_to_fs(url)
        if isinstance(files, LocalFileSystem):  # An object store would make a bucket of any misspelt name.
            files.makedirs(there, exist_ok=True)
        claim(url, index, for_good)
        for name in names:
            copy = f"{there}/{name}"
            if not (files.exists(copy) and files.size(copy) == (folder / name).stat().st_size):
                with (folder / name).open("rb") as source, files.open(copy, "wb") as target:
                    shutil.copyfileobj(source, target, _CHUNK)
    return StoredFolder(url=url, sha256=sha256)


def publish_tenant(source: DeltaSource, build: Path, store: str, for_good: bool = False) -> StoredTenant:
    """Publish a delta in our own format, so that replicas need no torch. It needs no weights of the build."""
    manifest = Manifest.load(build)
    with source.opened(build, manifest) as delta:
        assert manifest.base
        check_fit(delta, manifest.base)
        stored = publish(delta.folder, DELTA_FILE, store, for_good)
    return StoredTenant(delta=stored, conv_template=source.conv_template, system_prompt=source.system_prompt)


def fetch(stored: StoredFolder, index: str, only: Collection[str] | None = None, hold: ExitStack | None = None) -> Path:
    """Return a folder on this machine, with the index and all its files, or `only` some.

    It is not pruned until `hold` is closed.
    """
    if "://" not in stored.url:
        folder = Path(stored.url)
        if not folder.is_dir():
            raise IngotError(f"This node has no folder {folder}. Give --store a place that every node can read.")
        if in_place(folder, index) != stored:
            raise IngotError(f"{folder} has changed since the server was started. Start it again.")
        return folder
    folder = fetched_folder() / stored.sha256[:32]
    with _reporting(f"Cannot copy {stored.url} to {folder}"), ExitStack() as meanwhile:
        (hold or meanwhile).enter_context(in_use(folder))
        with file_lock(folder / ".lock"):  # The replicas of a node share one copy.
            if not ((folder / index).is_file() and file_sha256(folder / index) == stored.sha256):
                _download(stored, folder / index, stored.sha256, _MAX_INDEX_BYTES)
            listed: dict[str, Digest] = json.loads((folder / index).read_bytes())["files"]
            for name, digest in listed.items():
                if name != Path(name).name:
                    raise ValueError(f"it lists {name!r}, which is not in its folder")
                if (only is None or name in only) and find_mismatch(folder, {name: digest}):
                    _download(stored, folder / name, digest["sha256"], digest["size"])
    return folder


def _download(stored: StoredFolder, path: Path, sha256: str, max_bytes: int) -> None:
    """Download one file, under the folder's lock. It appears only if it has the right hash."""
    url, seen = f"{stored.url}/{path.name}", hashlib.sha256()
    remove_partials(path)
    with atomic_write(path) as partial, fsspec.open(url, "rb", expand=False) as source, partial.open("wb") as target:
        while target.tell() <= max_bytes and (chunk := source.read(_CHUNK)):
            seen.update(chunk)
            target.write(chunk)
        if seen.hexdigest() != sha256:
            raise IngotError(f"{url} is not the file that was put there. Delete it, and run `ingot serve` again.")


@contextmanager
def _reporting(work: str) -> Iterator[None]:
    try:
        yield
    except IngotError:
        raise
    except Exception as error:  # Each store's library has errors of its own.
        cause = "there is no such file or bucket" if isinstance(error, FileNotFoundError) else first_line(error)
        advice = "" if isinstance(error, ImportError) else " Check the address, the credentials and the free space."
        raise IngotError(f"{work}: {cause.rstrip('.')}.{advice}") from None
