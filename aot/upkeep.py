"""What the artifact cache holds, and freeing its space. Only entries with names that we gave are ever touched."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from aot import keys, store
from aot.catalog import find_row
from runtime.digests import find_fault
from runtime.errors import IngotError
from runtime.files import user_path
from runtime.manifest import Manifest


@dataclass(frozen=True)
class CachedBuild:
    folder: Path
    manifest: Manifest | None  # None if it cannot be read.

    @property
    def state(self) -> str:
        """An outdated build still runs by its folder, but an export of its model makes a new one."""
        if not self.manifest:
            return "unreadable"
        if not self.manifest.is_unchanged or find_fault(self.folder, self.manifest.files, sizes_only=True):
            return "damaged"
        return "current" if self.manifest.toolchain == keys.builder() else "outdated"


def builds(artifacts: Path) -> list[CachedBuild]:
    found = []
    for folder in _build_folders(artifacts):
        try:
            found.append(CachedBuild(folder, Manifest.load(folder)))
        except IngotError:
            found.append(CachedBuild(folder, None))
    return found


def leftovers(artifacts: Path) -> list[Path]:
    """What killed exports left, and the parts of no build."""
    used = {part for each in builds(artifacts) if each.manifest for part in each.manifest.parts}
    return _drafts(artifacts) + [
        path for path in _parts(artifacts) if path.relative_to(artifacts).as_posix() not in used
    ]


def size(folders: Iterable[Path]) -> int:
    """In bytes. A file that several of them link counts once."""
    sizes: dict[tuple[int, int], int] = {}
    for folder in folders:
        with suppress(FileNotFoundError):  # An export is renaming it.
            files = (path.lstat() for path in folder.rglob("*") if path.is_file())
            sizes |= {(each.st_dev, each.st_ino): each.st_size for each in files}
    return sum(sizes.values())


def total_size(artifacts: Path) -> int:
    return size([*_build_folders(artifacts), *_parts(artifacts), *_drafts(artifacts)])


def find(artifacts: Path, name: str) -> list[CachedBuild]:
    """The build with this name or folder, or every build of this model."""
    known, place = builds(artifacts), user_path(name).resolve()
    if found := [each for each in known if name == each.folder.name or place == each.folder]:
        return found
    models = {name}
    with suppress(IngotError):
        models.add(find_row(name).model)
    if found := [each for each in known if each.manifest and each.manifest.model in models]:
        return found
    raise IngotError(f"{artifacts} has no build or model {name!r}. `ingot cache list` shows what is there.")


def remove(artifacts: Path, doomed: list[CachedBuild], with_leftovers: bool) -> int:
    """Remove builds, and the parts that only they use. Gives the bytes freed."""
    if not doomed and not leftovers(artifacts):
        return 0
    with store.holding(artifacts, alone=True):
        before, spared = total_size(artifacts), [] if with_leftovers else leftovers(artifacts)
        for each in doomed:
            store.discard(each.folder)
        for path in set(leftovers(artifacts)).difference(spared):
            store.discard(path)
        for lock in _entries(artifacts / store.LOCKS, rf".*{keys.KEY_PATTERN}.*\.lock"):
            lock.unlink()
        return before - total_size(artifacts)


def _build_folders(artifacts: Path) -> list[Path]:
    return _entries(artifacts / store.BUILDS, rf".+-{keys.KEY_PATTERN}(-[0-9a-f]+)?")


def _parts(artifacts: Path) -> list[Path]:
    return [path for kind in store.PARTS for path in _entries(artifacts / kind, keys.KEY_PATTERN)]


def _drafts(artifacts: Path) -> list[Path]:
    draft = rf".*{keys.KEY_PATTERN}.*{re.escape(store.DRAFT_MARK)}\w+"
    return [path for kind in (store.BUILDS, *store.PARTS) for path in _entries(artifacts / kind, draft)]


def _entries(folder: Path, pattern: str) -> list[Path]:
    return sorted(path for path in folder.glob("*") if re.fullmatch(pattern, path.name))
