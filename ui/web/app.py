"""The Gradio app. Each page has its own state; the pages share only the loaded models."""

import logging
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import gradio as gr
import uvicorn
from fastapi import FastAPI
from starlette.middleware.trustedhost import TrustedHostMiddleware

from runtime import IngotError
from ui.chat.models import ModelPool
from ui.web import access, markup, page
from ui.web.builds_tab import BuildsTab
from ui.web.chat_tab import ChatTab
from ui.web.compare_tab import CompareTab
from ui.web.page_state import PageStates

HOST = "127.0.0.1"
_USUAL_PORTS = range(7860, 7960)


def create_app(models: ModelPool) -> gr.Blocks:
    pages = PageStates(models)
    with gr.Blocks(title="Ingot", analytics_enabled=False, fill_width=True) as app:
        gr.HTML("<h1>Ingot</h1>", padding=False, elem_id="title")
        with gr.Tabs(elem_id="tabs") as tabs:
            with gr.Tab("Chat", id="chat") as chat_tab:
                chat = ChatTab(pages)
            with gr.Tab("Compare", id="compare") as compare_tab:
                CompareTab(pages, compare_tab)
            with gr.Tab("Builds", id="builds") as builds_tab:
                builds = BuildsTab(pages, tabs, chat.model)
        chat_tab.select(chat.refresh, None, chat.model, **page.QUIET)
        builds_tab.select(lambda: builds.listing(), None, builds.table, **page.QUIET)
        chat.fold_settings(app)
        chat.survive_reloads(app)
        app.load(None, js=page.asset("dropdowns.js"))
        app.unload(pages.leave)
    return app


@contextmanager
def serving(models: ModelPool, port: int | None) -> Iterator[str]:
    """Serve the page in the background, and yield its address.

    Gradio's own `launch` would not do: it asks itself for a page, with no token and through any `http_proxy`.
    """
    with _listen(port) as listener:
        port = listener.getsockname()[1]
        token = access.token_for(port)
        blocks = create_app(models)
        site = _site(blocks, token)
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


def _site(blocks: gr.Blocks, token: str) -> FastAPI:
    """Return an app that has all of Gradio's routes under the token, and no others."""
    # The default theme would fetch web fonts.
    theme = gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["ui-monospace", "monospace"])
    theme.set(body_text_color_subdued="*neutral_500", input_placeholder_color="*neutral_500")  # The default is pale.
    site = FastAPI(openapi_url=None)
    site.add_middleware(access.TokenGuard, token=token)
    # Another site must not reach the app by pointing its own name at this machine.
    site.add_middleware(TrustedHostMiddleware, allowed_hosts=[HOST, "localhost"])
    css = page.asset("page.css") + markup.code_colours()
    # The run history would keep messages in the browser after their tab has closed.
    off: dict[str, Any] = dict(run_history=False, show_error=False, ssr_mode=False, mcp_server=False)
    return gr.mount_gradio_app(site, blocks, f"/{token}", theme=theme, css=css, footer_links=[], **off)
