"""Tokenizing a long prompt takes a hundred times its size, and glibc would keep that memory for good."""

import ctypes
import platform

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_ARENA_MAX = -8  # From malloc.h.


def share_between_threads() -> None:
    """Before any is started. Otherwise each keeps a heap of its own."""
    if _GLIBC:
        _GLIBC.mallopt(_M_ARENA_MAX, 1)


def trim() -> None:
    if _GLIBC:
        _GLIBC.malloc_trim(0)
