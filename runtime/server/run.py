"""Listens, and shuts down without cutting replies short."""

import asyncio
import ipaddress
import logging
import socket
import threading
from collections.abc import Callable
from types import FrameType

import uvicorn

from runtime.engine import Engine
from runtime.errors import IngotError
from runtime.server.app import make_app
from runtime.server.driver import Driver
from runtime.server.metrics import Metrics
from runtime.server.model import ServedModel

GRACE_SECONDS = 30


def bind(host: str, port: int) -> socket.socket:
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


def serve(
    engine: Engine, name: str, listener: socket.socket, api_key: str | None, queue: int, tell: Callable[[str], None]
) -> None:
    """Until SIGINT or SIGTERM."""
    threading.stack_size(32 * 2**20)  # Compiling a schema recurses in native code, and some systems' default is small.
    model, metrics = ServedModel(engine, name), Metrics(engine)
    driver = Driver(engine.scheduler, metrics, queue)
    config = uvicorn.Config(
        make_app(model, driver, metrics, api_key),
        ws="none",
        log_level="error",
        access_log=False,  # An address can hold a key or a prompt.
        timeout_keep_alive=75,  # Longer than clients keep a connection, or one might be closed just as it is reused.
        timeout_graceful_shutdown=GRACE_SECONDS + 2,
    )
    host, port = listener.getsockname()[:2]
    if not (api_key or ipaddress.ip_address(host).is_loopback):
        warning = "warning: anyone who can reach this port can use the model. Set INGOT_API_KEY to ask for a key."
        logging.getLogger("ingot").warning(warning)
    listener.listen()
    address = f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"
    _Server(config, driver, lambda: tell(f"Serving {model.name} at {address} (Ctrl-C to stop)")).run([listener])


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, driver: Driver, on_ready: Callable[[], None]) -> None:
        super().__init__(config)
        self._driver, self._on_ready = driver, on_ready

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._on_ready()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """The first signal gives the replies that have begun time to end. A second one ends them now."""
        loop, delay = asyncio.get_running_loop(), 0 if self.should_exit else GRACE_SECONDS
        self.should_exit = True
        loop.call_soon_threadsafe(loop.call_later, delay, self._driver.cut_off)
