"""Ends a replica that hangs. Serve then starts another, and the gateway moves its requests."""

import asyncio
import faulthandler
import os
import time
from collections.abc import Callable

_CHECKS = 10  # In each timeout.


async def watch(busy_since: Callable[[], float | None], timeout: float) -> None:
    """End the process once one step has taken `timeout` seconds, or this event loop has stood still for as long.

    The timer is a thread of Python's own that needs no GIL, so it fires whatever is stuck. It first writes each
    thread's stack, which has no prompt in it, to Ray's log of the replica.
    """
    stderr = os.dup(2)
    try:
        while True:
            began = busy_since()
            is_stuck = began is not None and time.monotonic() - began > timeout
            faulthandler.dump_traceback_later(1e-3 if is_stuck else timeout, exit=True, file=stderr)
            await asyncio.sleep(timeout if is_stuck else timeout / _CHECKS)
    finally:
        faulthandler.cancel_dump_traceback_later()
        os.close(stderr)
