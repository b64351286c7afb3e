"""Hashes a folder's files, and verifies them against recorded sizes and hashes."""

import hashlib
import os
from functools import partial
from io import BufferedReader, FileIO
from pathlib import Path
from typing import TypedDict

from runtime.system.receipts import cached_check

_QUICK_TO_HASH = 32 * 2**20

_hashed = dict[object, str]()  # Spares a second reading where no receipt can be kept.


class Digest(TypedDict):
    size: int
    sha256: str


def file_state(path: Path) -> tuple[int, int, int]:
    """Return a cheap fingerprint that changes with the contents. A copy can keep a file's mtime, but not its ctime."""
    return _state(path.stat())


def digest_files(folder: Path) -> dict[str, Digest]:
    return {path.name: Digest(size=path.stat().st_size, sha256=file_sha256(path)) for path in sorted(folder.iterdir())}


def find_mismatch(folder: Path, digests: dict[str, Digest], sizes_only: bool = False) -> str | None:
    """Describe the first file that differs from its digest, or return None if all match."""
    for name, digest in digests.items():
        path = folder / name
        if not path.is_file():
            return f"{path} is missing"
        if (size := path.stat().st_size) != digest["size"]:
            return f"{path} has {size} bytes instead of {digest['size']}"
        if not sizes_only and file_sha256(path) != digest["sha256"]:
            return f"{path} has other contents"
    return None


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return opened_sha256(file)


def opened_sha256(file: BufferedReader | FileIO) -> str:
    """Return the hash of a whole file. A large one is read again only once it has been touched."""
    status = os.fstat(file.fileno())
    if status.st_size <= _QUICK_TO_HASH:
        return _read_sha256(file)
    facts = (status.st_dev, status.st_ino, _state(status))
    if facts not in _hashed:
        _hashed[facts] = cached_check(partial(_read_sha256, file), "sha256", *facts)
    return _hashed[facts]


def _state(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _read_sha256(file: BufferedReader | FileIO) -> str:
    file.seek(0)
    return hashlib.file_digest(file, "sha256").hexdigest()
