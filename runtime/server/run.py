"""Checks the server's options, listens, and shuts down without cutting replies short."""

import asyncio
import ipaddress
import logging
import socket
import sys
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from types import FrameType
from typing import TextIO

import uvicorn

from runtime.format.manifest import Manifest
from runtime.server.app import make_app
from runtime.server.connections import KEEP_ALIVE_SECONDS, MAX_CONNECTIONS, Connection, accept, max_connections
from runtime.server.guard import resolve_api_key
from runtime.server.service import Service
from runtime.system.errors import IngotError
from runtime.system.files import user_path

GRACE_SECONDS = 30


def resolve_delta_dir(delta_dir: Path | None) -> Path | None:
    folder = delta_dir and user_path(delta_dir).resolve()
    if folder and not folder.is_dir():
        raise IngotError(f"{folder} is not a folder. Give --delta-dir the one that holds the deltas.")
    return folder


def check_takes_tenants(manifest: Manifest) -> None:
    if not manifest.tenants:
        raise IngotError("This build has no room for tenants. Export it with --tenants, or leave out --delta-dir.")


def serve(
    opening: AbstractContextManager[Service], host: str, port: int, key: str | None, delta_dir: Path | None
) -> None:
    """Serve until SIGINT or SIGTERM. `opening` loads the service, once the options and the port are known good."""
    api_key, delta_dir = resolve_api_key(key), resolve_delta_dir(delta_dir)
    stdout = sys.stdout  # Opening the service may silence it.
    with _bind(host, port) as listener, opening as service:
        config = uvicorn.Config(
            make_app(service, api_key, delta_dir, host),
            loop="asyncio",  # With `http`, so that nothing changes when Ray installs uvloop and httptools.
            http="h11",
            ws="none",
            log_level="error",
            access_log=False,  # An address can hold a key or a prompt. `RequestLog` has ours.
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
        )
        host, port = listener.getsockname()[:2]
        if not (api_key or ipaddress.ip_address(host).is_loopback):
            warning = "warning: anyone who can reach this port can use the model. Set INGOT_API_KEY to ask for a key."
            logging.getLogger("ingot").warning(warning)
        listener.listen(MAX_CONNECTIONS)
        address = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
        _Server(config, service, address, stdout).run([listener])


def _bind(host: str, port: int) -> socket.socket:
    """Bind without listening, so that a taken port is reported at once and no client waits for the model to load."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        if sys.platform != "win32":  # There it would let two servers share the port.
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", error)
        raise IngotError(f"Cannot listen on {host}, port {port} ({cause}). Give another --host or --port.") from error
    return listener


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, service: Service, address: str, stdout: TextIO) -> None:
        super().__init__(config)
        self._service, self._address, self._stdout = service, address, stdout

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        assert sockets
        await super().startup([])
        self._max_connections = max_connections()
        factory = partial(Connection, self.config, self.server_state, self.lifespan.state)
        accepting = accept(sockets[0], factory, self.server_state.connections, self._max_connections)
        self._accepting = asyncio.create_task(accepting)
        names = [card.name for card in await self._service.model_cards() if not card.is_tenant]
        served = names[0] if len(names) == 1 else f"{len(names)} models"
        print(f"Serving {served} at {self._address} (Ctrl-C to stop)", file=self._stdout, flush=True)

    async def on_tick(self, counter: int) -> bool:
        if counter % 5 == 0:  # Twice a second.
            connections = list(self.server_state.connections)
            for each in connections:
                assert isinstance(each, Connection)
                each.drop_if_stuck(is_crowded=len(connections) >= self._max_connections)
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._accepting.cancel()
        await asyncio.wait([self._accepting])
        await super().shutdown(sockets)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """On the first signal, give open requests time to end. On a second, abort them now."""
        loop = asyncio.get_running_loop()
        delay = 0 if self.should_exit else GRACE_SECONDS
        self.should_exit = True
        loop.call_soon_threadsafe(loop.call_later, delay, self._abort_all)

    def _abort_all(self) -> None:
        def hang_up() -> None:
            for connection in list(self.server_state.connections):
                connection.transport.abort()

        self._service.abort_all()
        asyncio.get_running_loop().call_later(1, hang_up)  # On clients that neither read nor finish sending.
