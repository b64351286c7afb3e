"""Tunes glibc's heap. Tokenizing a long prompt takes a hundred times its size, which glibc would keep for good."""

import ctypes
import platform

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_ARENA_MAX = -8  # From malloc.h.


def share_between_threads() -> None:
    """Make threads share one heap, instead of each keeping its own. Call it before any is started."""
    if _GLIBC:
        _GLIBC.mallopt(_M_ARENA_MAX, 1)


def trim() -> None:
    if _GLIBC:
        _GLIBC.malloc_trim(0)
