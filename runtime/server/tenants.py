"""Checks on `--delta-dir`, the folder from which clients may add tenants."""

from pathlib import Path

from runtime.format.manifest import Manifest
from runtime.system.errors import IngotError
from runtime.system.files import user_path


def resolve_delta_dir(delta_dir: Path | None) -> Path | None:
    folder = delta_dir and user_path(delta_dir).resolve()
    if folder and not folder.is_dir():
        raise IngotError(f"{folder} is not a folder. Give --delta-dir the one that holds the deltas.")
    return folder


def check_takes_tenants(manifest: Manifest) -> None:
    if not manifest.tenants:
        raise IngotError("This build has no room for tenants. Export it with --tenants, or leave out --delta-dir.")
