"""Lists the artifact cache's entries and removes them. Only entries with names that we gave are ever touched.

A calibration can take hours, so it is removed only when it or its model is named.
"""

import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from aot.cache import keys, provenance, store
from aot.catalog import find_row, short_name
from runtime.format.manifest import MANIFEST_FILE, Manifest
from runtime.system.atomic import PARTIAL_MARK, atomic_remove
from runtime.system.digests import file_state, find_mismatch
from runtime.system.errors import IngotError
from runtime.system.files import user_path


@dataclass(frozen=True)
class CachedBuild:
    folder: Path
    manifest: Manifest | None  # None if it cannot be read.

    @property
    def name(self) -> str:
        return self.folder.name

    @cached_property
    def source(self) -> str | None:
        """The hub id or resolved path of its checkpoint, or None if the cache has no record of it."""
        hub_id = self.manifest.model if self.manifest and self.manifest.revision else None
        return next(iter(provenance.read(self.folder).sources), hub_id)

    @property
    def made_at(self) -> float:
        with suppress(OSError):  # It is being removed.
            return (self.folder / MANIFEST_FILE).stat().st_mtime
        return 0

    @property
    def state(self) -> str:
        """The state that listings show. An outdated build still runs by its folder, but an export makes a new one."""
        if not self.manifest:
            return "unreadable"
        if not self.manifest.is_unchanged or find_mismatch(self.folder, self.manifest.files, sizes_only=True):
            return "damaged"
        return "current" if self.manifest.toolchain == keys.builder_version() else "outdated"


@dataclass(frozen=True)
class CachedCalibration:
    folder: Path
    name: str
    options: str
    sources: frozenset[str | None]  # Those that asked for it. None stands for one of which there is no record.
    builds: tuple[str, ...]  # The names of those that were made from it.

    @property
    def state(self) -> str:
        return "finished" if self.folder.name == self.name else "unfinished"


CacheEntry = CachedBuild | CachedCalibration


def builds(artifacts: Path) -> list[CachedBuild]:
    found = []
    for folder in _build_folders(artifacts):
        try:
            found.append(CachedBuild(folder, Manifest.load(folder)))
        except IngotError:
            found.append(CachedBuild(folder, None))
    return found


def state(artifacts: Path) -> frozenset[object]:
    """Return what changes whenever a build or a name does. It is far quicker than reading the builds."""
    found: set[object] = set()
    for path in [*(artifacts / store.BUILDS).glob(f"*/{MANIFEST_FILE}"), artifacts / store.NAMES_FILE]:
        with suppress(OSError):
            found.add((path, file_state(path)))
    return frozenset(found)


def calibrations(artifacts: Path) -> list[CachedCalibration]:
    """Return the finished calibrations, and the unfinished ones that have saved any progress."""
    known = builds(artifacts)
    found = []
    for folder in _calibration_folders(artifacts):
        name = folder.name.removesuffix(store.UNFINISHED_MARK)
        record = provenance.read(folder.with_name(name))
        users = [each for each in known if each.manifest and f"{store.CALIBRATIONS}/{name}" in each.manifest.parts]
        sources = frozenset([*record.sources, *(each.source for each in users)] or [None])
        found.append(CachedCalibration(folder, name, record.options, sources, tuple(each.name for each in users)))
    return found


def leftovers(artifacts: Path) -> list[Path]:
    """Return what killed exports left, and the parts of no build. No calibration is among them."""
    used = {part for each in builds(artifacts) if each.manifest for part in each.manifest.parts}
    unused = [path for path in _parts(artifacts) if path.relative_to(artifacts).as_posix() not in used]
    costly = _calibration_folders(artifacts)
    return [path for path in [*_partials(artifacts), *unused] if path not in costly]


def size(folders: Iterable[Path]) -> int:
    """Return the folders' size in bytes. A file that several of them link counts once."""
    sizes: dict[tuple[int, int], int] = {}
    for folder in folders:
        with suppress(FileNotFoundError):  # An export is renaming it.
            files = (path.lstat() for path in folder.rglob("*") if path.is_file())
            sizes |= {(each.st_dev, each.st_ino): each.st_size for each in files}
    return sum(sizes.values())


def total_size(artifacts: Path) -> int:
    return size([*_build_folders(artifacts), *_parts(artifacts), *_partials(artifacts)])


def find(artifacts: Path, names: Sequence[str]) -> tuple[list[CacheEntry], list[CacheEntry]]:
    """Return the entries that the names stand for, and those that may belong with them but were not named.

    A model stands for its builds, and for the calibrations that no other model asked for.
    """
    known = builds(artifacts)
    calibrated = calibrations(artifacts)
    entries: list[CacheEntry] = [*known, *calibrated]
    named = list[CacheEntry]()
    models = set[str]()
    for name in names:
        place = user_path(name).resolve()
        if found := [each for each in entries if name == each.name or place == each.folder]:
            named += found
        elif source := _find_source(name, known, calibrated):
            models.add(source)
        else:
            named.append(_find_unrecorded(name, known, artifacts))
    named += [each for each in known if each.source in models]
    named += [each for each in calibrated if each.sources <= models]
    selected = list({each.folder: each for each in named}.values())
    gone = {each.name for each in selected}
    related: list[CacheEntry] = [each for each in calibrated if each.sources & models or gone.intersection(each.builds)]
    related += [each for last_name in sorted(set(map(short_name, models))) for each in _unrecorded(last_name, known)]
    return selected, [each for each in related if each.name not in gone]


def remove(artifacts: Path, selected: Sequence[CacheEntry], with_leftovers: bool) -> int:
    """Remove these entries, and the weights and modules that only they use. Return the bytes freed."""
    if not selected and not leftovers(artifacts):
        return 0
    with store.lock_cache(artifacts, exclusive=True):
        before = total_size(artifacts)
        spared = [] if with_leftovers else leftovers(artifacts)
        for each in selected:
            atomic_remove(each.folder)
        for path in set(leftovers(artifacts)).difference(spared):
            atomic_remove(path)
        for lock in _entries(artifacts / store.LOCKS, rf".*{keys.KEY_PATTERN}.*\.lock"):
            lock.unlink()
        left = {each.name for each in calibrations(artifacts)} | {each.name for each in _build_folders(artifacts)}
        for record in _entries(artifacts / provenance.FOLDER, rf".*{keys.KEY_PATTERN}.*\.(json|partial.*)"):
            if record.stem not in left:
                record.unlink()
        return before - total_size(artifacts)


def _find_source(name: str, known: list[CachedBuild], calibrated: list[CachedCalibration]) -> str | None:
    """Return the one recorded source that a name can mean, if there is any."""
    sources = {each.source for each in known}.union(*(each.sources for each in calibrated))
    candidates = {provenance.source_id(str(user_path(name).absolute()))} if name else set()
    with suppress(IngotError):
        candidates.add(provenance.source_id(find_row(name).hf_model_name))
    found = sorted(each for each in candidates if each in sources)
    if not found and _is_bare(name):
        found = sorted(each for each in sources if each and short_name(each) == name)
        found += [each.name for each in _unrecorded(name, known)] if found else []
    if len(found) > 1:
        raise _ambiguous(name, found)
    return found[0] if found else None


def _find_unrecorded(name: str, known: list[CachedBuild], artifacts: Path) -> CachedBuild:
    """Return the one build that has this last name and no recorded source. Such a build never matches a path."""
    found = _unrecorded(os.path.basename(os.path.abspath(name)), known) if name else []
    if not found:
        raise IngotError(f"{artifacts} has no build or model {name!r}. `ingot cache list` shows what is there.")
    if not _is_bare(name):
        raise IngotError(
            f"The cache has no record of which folder these were built from, so they may not be {name}'s:"
            f" {', '.join(each.name for each in found)}. Give the name of each build to remove."
        )
    if len(found) > 1:
        raise _ambiguous(name, [each.name for each in found])
    return found[0]


def _unrecorded(last_name: str, known: list[CachedBuild]) -> list[CachedBuild]:
    return [each for each in known if each.manifest and each.manifest.model == last_name and not each.source]


def _is_bare(name: str) -> bool:
    """Tell whether a name is only a last name: no path, and no row of the model map."""
    with suppress(IngotError):
        find_row(name)
        return False
    return "/" not in name and not os.path.lexists(name)


def _ambiguous(name: str, candidates: list[str]) -> IngotError:
    return IngotError(
        f"{name!r} is ambiguous: it could mean {' or '.join(candidates)}."
        " Give a full path, or a build's name from `ingot cache list`."
    )


def _build_folders(artifacts: Path) -> list[Path]:
    return _entries(artifacts / store.BUILDS, rf".+-{keys.KEY_PATTERN}(-[0-9a-f]+)?")


def _calibration_folders(artifacts: Path) -> list[Path]:
    pattern = rf"{keys.KEY_PATTERN}({re.escape(store.UNFINISHED_MARK)})?"
    return [path for path in _entries(artifacts / store.CALIBRATIONS, pattern) if any(path.glob("*"))]


def _parts(artifacts: Path) -> list[Path]:
    return [path for kind in store.PARTS for path in _entries(artifacts / kind, keys.KEY_PATTERN)]


def _partials(artifacts: Path) -> list[Path]:
    pattern = rf".*{keys.KEY_PATTERN}.*{re.escape(PARTIAL_MARK)}\w+"
    return [path for kind in (store.BUILDS, *store.PARTS) for path in _entries(artifacts / kind, pattern)]


def _entries(folder: Path, pattern: str) -> list[Path]:
    return sorted(path for path in folder.glob("*") if re.fullmatch(pattern, path.name))
