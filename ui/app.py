"""The Gradio app. Each page has its own visit; the pages share only the loaded models."""

import gradio as gr
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware

from runtime import IngotError
from ui import page
from ui.builds_tab import BuildsTab
from ui.chat_tab import ChatTab
from ui.compare_tab import CompareTab
from ui.models import Models
from ui.visit import Visits

HOST = "127.0.0.1"


def create_app(models: Models) -> gr.Blocks:
    visits = Visits(models)
    with gr.Blocks(title="Ingot", analytics_enabled=False, fill_width=True) as app:
        gr.HTML("<h1>Ingot</h1>", padding=False, elem_id="title")
        with gr.Tabs(elem_id="tabs") as tabs:
            with gr.Tab("Chat", id="chat") as first:
                chat = ChatTab(visits)
            with gr.Tab("Compare", id="compare"):
                CompareTab(visits)
            with gr.Tab("Builds", id="builds") as second:
                builds = BuildsTab(visits, tabs, chat.model)
        first.select(chat.refresh, None, chat.model, **page.QUIET)
        second.select(lambda: builds.listing(), None, builds.table, **page.QUIET)
        chat.fold_settings(app)
        chat.survive_reloads(app)
        app.unload(visits.leave)
    return app


def launch(models: Models, port: int | None, open_browser: bool) -> tuple[gr.Blocks, str]:
    """Start serving in the background, and give the app and its address."""
    # The default theme would fetch web fonts.
    theme = gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["ui-monospace", "monospace"])
    theme.set(body_text_color_subdued="*neutral_500", input_placeholder_color="*neutral_500")  # The default is pale.
    # Another site must not reach the app by pointing its own name at this machine.
    local_only = Middleware(TrustedHostMiddleware, allowed_hosts=[HOST, "localhost"])
    app = create_app(models)
    try:
        _, address, _ = app.launch(
            server_name=HOST,
            server_port=port,
            inbrowser=open_browser,
            theme=theme,
            css=page.style(),
            footer_links=[],
            share=False,
            ssr_mode=False,
            quiet=True,
            prevent_thread_lock=True,
            app_kwargs={"middleware": [local_only]},
        )
    except (OSError, OverflowError) as error:
        tried = port or "7860 and up"
        raise IngotError(f"Cannot listen on {HOST}, port {tried}. Choose another with --port.") from error
    return app, address
