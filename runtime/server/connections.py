"""Bounds a server's connections: how many are open, and how long one may do nothing."""

import asyncio
import os
import socket
import sys
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

MAX_CONNECTIONS = 4096
KEEP_ALIVE_SECONDS = 75  # Longer than clients keep a connection, or one might be closed as it is reused.
FIRST_REQUEST_SECONDS = 30  # For the headers of a new connection.
STALL_SECONDS = 30  # For a client to read any of what waits for it.
_CROWDED_SECONDS = 1  # How long a connection may be idle while no other can be accepted.
_SPARE_FILES = 48  # Descriptors for all else that the server opens, such as a tenant's files.
_SEND_BUFFER = 2**16  # The system's would grow to megabytes, which hide whether the client reads.
_PAUSE_SECONDS = 0.05


class Connection(H11Protocol):
    """uvicorn's protocol, with a record of when it last got anywhere."""

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # The system's buffer is enough. A response waits once that is full.
        self._idle_since = self._drained_at = time.monotonic()
        self._unsent = 0

    def on_response_complete(self) -> None:
        self._idle_since = time.monotonic()
        super().on_response_complete()

    def resume_writing(self) -> None:
        self._drained_at = time.monotonic()
        super().resume_writing()

    def drop_if_stuck(self, is_crowded: bool) -> None:
        """Close it if its client has stopped reading, or has been too long in sending a request."""
        now, unsent = time.monotonic(), self.transport.get_write_buffer_size()
        if not unsent or unsent != self._unsent:
            self._drained_at, self._unsent = now, unsent
        elif now - self._drained_at > STALL_SECONDS:
            self.transport.abort()
        if self.cycle is None or self.cycle.response_complete:
            timeout = KEEP_ALIVE_SECONDS if self.cycle else FIRST_REQUEST_SECONDS
            if now - self._idle_since > (_CROWDED_SECONDS if is_crowded else timeout):
                self.transport.close()


def max_connections() -> int:
    """Return how many connections this process has descriptors for, after raising its limit as far as it may."""
    if sys.platform == "win32":  # It has no such limit on sockets.
        return MAX_CONNECTIONS
    import resource

    in_use = len(os.listdir("/dev/fd")) + _SPARE_FILES
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = in_use + MAX_CONNECTIONS if hard == resource.RLIM_INFINITY else min(in_use + MAX_CONNECTIONS, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return max(wanted - in_use, 1)


async def accept(
    listener: socket.socket, factory: Callable[[], Connection], connections: Collection[object], limit: int
) -> None:
    """Accept connections until cancelled. Past `limit`, clients wait in the listener's backlog.

    asyncio's own loop would accept until it ran out of descriptors, and then log a traceback for each try.
    """
    loop = asyncio.get_running_loop()
    listener.setblocking(False)
    while True:
        if len(connections) < limit:
            with suppress(OSError):  # The client has left, or something else has taken the descriptors.
                connection, _ = await loop.sock_accept(listener)
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER)
                await loop.connect_accepted_socket(factory, connection)
                continue
        await asyncio.sleep(_PAUSE_SECONDS)
