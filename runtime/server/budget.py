"""One limit on the memory that all open requests hold together: their bodies, prompts and replies."""

import asyncio
import ctypes
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from runtime.server.errors import ApiError
from runtime.system.errors import memory_limits
from runtime.system.hardware import host_memory

MAX_BYTES = 512 * 2**20
_LARGE = 2**20  # Requests that hold more leave a quarter of the budget to the others.
_WORTH_TRIMMING = 2**17
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_ARENA_MAX = -8  # From malloc.h.


class MemoryBudget:
    """The bytes that requests may reserve. The default is a quarter of what this process may use, up to MAX_BYTES."""

    def __init__(self, total: int | None = None) -> None:
        memory = min([host_memory(), *memory_limits().values()])
        self.total = total or min(memory // 4, MAX_BYTES)
        self.used = 0
        self.lock = threading.Lock()

    @contextmanager
    def reserve(self) -> Iterator["Reservation"]:
        """Open one request's reservation, on the event loop. All of it is given back at the end of the block."""
        reservation = Reservation(self)
        try:
            yield reservation
        finally:
            with self.lock:
                self.used -= reservation.size
                reservation.is_open = False
            if reservation.size > _WORTH_TRIMMING:
                asyncio.get_running_loop().call_soon(trim_heap)


class Reservation:
    """The estimated bytes of one request. Any thread may add to it, before it allocates them."""

    def __init__(self, budget: MemoryBudget) -> None:
        self._budget = budget
        self.size = 0
        self.is_open = True

    @property
    def is_large(self) -> bool:
        return self.size > _LARGE

    def add(self, size: int) -> None:
        budget, wanted = self._budget, self.size + size
        limit = budget.total * 3 // 4 if wanted > _LARGE else budget.total
        if wanted > limit:
            raise ApiError(
                f"The request needs over {limit // 10**6} MB, which is all that this server lets one hold. Shorten the"
                " prompt, or lower n, max_tokens or the number of logprobs.",
                status=413,
                code="request_too_large",
            )
        with budget.lock:
            if not self.is_open:  # Its client has left, and another thread has not yet noticed.
                raise ApiError("The request has ended.")
            if budget.used + size > limit:
                message = "Other requests hold the server's memory. Try again soon."
                raise ApiError(message, status=429, code="rate_limit_exceeded")
            budget.used += size
            self.size += size


def share_heap() -> None:
    """Make threads share one heap, instead of each keeping its own. Call it before any is started."""
    if _GLIBC:
        _GLIBC.mallopt(_M_ARENA_MAX, 1)


def trim_heap() -> None:
    """Return free memory to the system. Tokenizing takes a hundred times a prompt's size, which glibc would keep."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)
