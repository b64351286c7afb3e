"""The Gradio app. It serves the page, which shows the workspace and holds no state of its own."""

import logging
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.resources import files
from typing import Any

import gradio as gr
import uvicorn
from fastapi import FastAPI
from starlette.middleware.trustedhost import TrustedHostMiddleware

from runtime import IngotError
from ui.chat.models import ModelPool
from ui.web import access, markup, sync
from ui.web.layout import create_app
from ui.web.workspace import Workspace

HOST = "127.0.0.1"
_USUAL_PORTS = range(7860, 7960)


@contextmanager
def serving(models: ModelPool, port: int | None) -> Iterator[str]:
    """Serve the page in the background, and yield its address.

    Gradio's own `launch` would not do: it asks itself for a page, with no token and through any `http_proxy`.
    """
    workspace = Workspace(models)
    with _listen(port) as listener, workspace.running():
        port = listener.getsockname()[1]
        token = access.token_for(port)
        blocks = create_app(models.tenants, models.first.device)
        site = _site(blocks, workspace, token)
        config = uvicorn.Config(site, ws="none", log_level="error", access_log=False, timeout_graceful_shutdown=1)
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        try:
            while not server.started:
                thread.join(0.01)
                if not thread.is_alive():
                    raise IngotError("The page's server did not start. Is there enough free memory?")
            yield f"http://{HOST}:{port}/{token}/"
        finally:
            # Open pages never end their streams, and uvicorn would print a traceback for each that it cuts off.
            logging.getLogger("uvicorn.error").setLevel(logging.CRITICAL)
            blocks.close(verbose=False)
            server.should_exit = True
            thread.join(5)


def _listen(port: int | None) -> socket.socket:
    for each in _USUAL_PORTS if port is None else [port]:
        try:
            return socket.create_server((HOST, each))
        except OSError as error:
            cause = error
    tried = port or f"{_USUAL_PORTS[0]} and up"
    raise IngotError(f"Cannot listen on {HOST}, port {tried}. Choose another with --port.") from cause


def _site(blocks: gr.Blocks, workspace: Workspace, token: str) -> FastAPI:
    """Return an app that has our route and all of Gradio's under the token, and no others."""
    # The default theme would fetch web fonts.
    theme = gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["ui-monospace", "monospace"])
    theme.set(body_text_color_subdued="*neutral_500", input_placeholder_color="*neutral_500")  # The default is pale.
    site = FastAPI(openapi_url=None)
    site.add_middleware(access.TokenGuard, token=token)
    # Another site must not reach the app by pointing its own name at this machine.
    site.add_middleware(TrustedHostMiddleware, allowed_hosts=[HOST, "localhost"])
    site.include_router(sync.routes(workspace), prefix=f"/{token}")
    style, script = (files("ui.web").joinpath(name).read_text(encoding="utf-8") for name in ("page.css", "page.js"))
    head = f"<style>{style}{markup.code_colours()}</style><script>{script}</script>"
    # The run history would keep messages in the browser after their tab has closed.
    off: dict[str, Any] = dict(run_history=False, show_error=False, ssr_mode=False, mcp_server=False)
    return gr.mount_gradio_app(site, blocks, f"/{token}", theme=theme, head=head, footer_links=[], **off)
