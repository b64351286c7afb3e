"""Reads the limits that a container or a systemd unit puts on this process, under cgroup v1 or v2."""

import re
from contextlib import suppress
from pathlib import Path, PurePosixPath

_PROCESS = Path("/proc/self")


def cpu_quota() -> float | None:
    """Return how many processors' time this process may use, or None if there is no quota."""
    quotas = []
    for folder in _folders("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # No limit is spelled "max" in v2, and -1 in v1.
                quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                if quota > 0:
                    quotas.append(quota / period)
    return min(quotas, default=None)


def memory_limit() -> int | None:
    """Return the bytes past which this process is killed or throttled, or None if there is no limit."""
    limits = []
    for folder in _folders("memory"):
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):
                limits.append(int((folder / name).read_text()))
    return min(limits, default=None)


def _folders(controller: str) -> list[Path]:
    """Return this process's cgroup for a controller, and its visible ancestors, whose limits bind it too."""
    try:
        memberships = (_PROCESS / "cgroup").read_text(errors="surrogateescape")
        mounts = (_PROCESS / "mountinfo").read_text(errors="surrogateescape")
    except OSError:  # Not Linux.
        return []
    own = {}
    for line in memberships.splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    folders = []
    for line in mounts.split("\n"):
        place, _, filesystem = line.partition(" - ")
        kind, *_, options = filesystem.split(" ") if filesystem else ("", "")
        if kind in own and (kind == "cgroup2" or controller in options.split(",")):
            root, mount_point = map(_unescaped, place.split(" ")[3:5])
            # A container may be shown only its own part of the tree, and then that is what is mounted.
            inner = own[kind].relative_to(root) if own[kind].is_relative_to(root) else PurePosixPath()
            folders += [Path(mount_point, each) for each in (inner, *inner.parents)]
    return folders


def _unescaped(path: str) -> str:
    """Undo mountinfo's octal escapes, as of a space."""
    return re.sub(r"\\([0-7]{3})", lambda found: chr(int(found[1], 8)), path)
