"""Listens, and shuts down without cutting replies short."""

import asyncio
import ipaddress
import logging
import re
import socket
import threading
from collections.abc import Callable
from pathlib import Path
from types import FrameType

import uvicorn

from runtime.engine import Engine
from runtime.errors import IngotError
from runtime.server import heap
from runtime.server.app import make_app
from runtime.server.driver import Driver
from runtime.server.metrics import Metrics
from runtime.server.model import ServedModels

GRACE_SECONDS = 30


def serve(
    load: Callable[[], Engine], name: str, host: str, port: int, api_key: str | None, queue: int, delta_dir: Path | None
) -> None:
    """Until SIGINT or SIGTERM."""
    if api_key is not None and not re.fullmatch(r"[!-~]+", api_key := api_key.strip()):
        raise IngotError("The API key is empty or could not be sent in a header. Use ASCII, with no spaces.")
    if delta_dir and not (delta_dir := delta_dir.expanduser().resolve()).is_dir():
        raise IngotError(f"{delta_dir} is not a folder. Give --delta-dir the one that holds the deltas.")
    threading.stack_size(32 * 2**20)  # Compiling a schema recurses in native code, and some systems' default is small.
    heap.share_between_threads()
    with _bind(host, port) as listener:
        engine = load()
        if delta_dir and not engine.manifest.tenants:
            raise IngotError("This build has no room for tenants. Export it with --tenants, or leave out --delta-dir.")
        models, metrics = ServedModels(engine, name), Metrics(engine)
        driver = Driver(engine.scheduler, metrics, queue)
        config = uvicorn.Config(
            make_app(models, driver, metrics, api_key, delta_dir),
            ws="none",
            log_level="error",
            access_log=False,  # An address can hold a key or a prompt.
            timeout_keep_alive=75,  # Longer than clients keep a connection, or one might be closed as it is reused.
        )
        host, port = listener.getsockname()[:2]
        if not (api_key or ipaddress.ip_address(host).is_loopback):
            warning = "warning: anyone who can reach this port can use the model. Set INGOT_API_KEY to ask for a key."
            logging.getLogger("ingot").warning(warning)
        listener.listen()
        address = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
        _Server(config, driver, f"Serving {models.base.name} at {address} (Ctrl-C to stop)").run([listener])


def _bind(host: str, port: int) -> socket.socket:
    """Before the model is loaded, so that a taken port is told at once. Connections are refused until it is ready."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", error)
        raise IngotError(f"Cannot listen on {host}, port {port} ({cause}). Give another --host or --port.") from error
    return listener


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, driver: Driver, greeting: str) -> None:
        super().__init__(config)
        self._driver, self._greeting = driver, greeting

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        print(self._greeting, flush=True)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """The first signal gives the replies that have begun time to end. A second one ends them now."""
        loop, delay = asyncio.get_running_loop(), 0 if self.should_exit else GRACE_SECONDS
        self.should_exit = True
        loop.call_soon_threadsafe(loop.call_later, delay, self._cut_off)

    def _cut_off(self) -> None:
        def hang_up() -> None:
            for connection in list(self.server_state.connections):
                connection.transport.abort()

        self._driver.cut_off()
        asyncio.get_running_loop().call_later(1, hang_up)  # On clients that neither read nor finish sending.
