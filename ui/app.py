"""The Gradio app. Each browser tab has its own conversation; the engine keeps only a cache."""

import html
import time
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import gradio as gr

from runtime import Engine, IngotError, Reply, Sampling
from ui import markup
from ui.terminal import opening

HOST = "127.0.0.1"
REDRAW_SECONDS = 0.1  # Drawing takes cores from the model, so it is not done for every token.


def _status(reply: Reply, engine: Engine) -> str:
    used = min(reply.prompt_tokens + len(reply.token_ids), engine.max_tokens)
    parts = [f"{reply.steps / reply.decode_seconds:.1f} tokens/s"] if reply.steps else []
    parts += [f"first token after {reply.prefill_seconds:.2f} s", f"{used} of {engine.max_tokens} tokens of context"]
    return " · ".join(parts + ["cut off at the token limit"] * (reply.finish_reason == "length"))


def _message_box(busy: bool, **changes: Any) -> dict[str, Any]:
    return gr.update(submit_btn=not busy, stop_btn=busy, **changes)


def _chat_tab(engine: Engine) -> None:
    defaults, history = Sampling(), gr.State([])
    chatbot = gr.Chatbot(height="60vh", show_label=False, buttons=[], render_markdown=False, latex_delimiters=[])
    box = gr.Textbox(placeholder="Ask something", show_label=False, submit_btn=True, autofocus=True, max_lines=8)
    status = gr.HTML(elem_id="status", padding=False)
    with gr.Accordion("Settings", open=False):
        settings = [
            gr.Textbox("", label="System prompt", placeholder="The model's own"),
            gr.Slider(0, 2, defaults.temperature, step=0.05, label="Temperature"),
            gr.Slider(0, 1, defaults.top_p, step=0.01, label="Top-p"),
            gr.Slider(0, engine.max_tokens, 0, step=1, label="Longest reply", info="In tokens; 0 is no limit"),
        ]

    def respond(
        text: str, messages: list[dict[str, str]], system: str, temperature: float, top_p: float, max_tokens: int
    ) -> Iterator[dict[Any, Any]]:
        """`messages` is changed in place, so a reply that is stopped stays in the conversation as far as it got."""
        question, answer = {"role": "user", "content": text}, {"role": "assistant", "content": ""}
        try:
            prompt = [*opening(system.strip() or None), *messages, question]
            sampling = Sampling(temperature=temperature, top_p=top_p)
            with closing(engine.chat(prompt, sampling, max_tokens=max_tokens or None)) as reply:
                earlier = markup.bubbles([*messages, question])
                messages += [question, answer]

                def redraw() -> dict[Any, Any]:
                    answer["content"] = reply.text
                    return {chatbot: earlier + markup.bubbles([answer]), status: _status(reply, engine)}

                yield {chatbot: earlier, box: _message_box(busy=True, value=""), status: "Reading the prompt"}
                due = 0.0
                for _ in reply:
                    if time.monotonic() >= due:
                        yield redraw()
                        due = time.monotonic() + REDRAW_SECONDS
                yield redraw()
        except IngotError as error:
            yield {status: f'<p role="alert">{html.escape(str(error))}</p>'}
        yield {box: _message_box(busy=False)}

    quiet: dict[str, Any] = {"show_progress": "hidden", "api_visibility": "private"}
    replying = box.submit(respond, [box, history, *settings], [chatbot, box, status], **quiet)
    box.stop(lambda: _message_box(busy=False), None, box, cancels=replying, **quiet)
    cleared = [history, chatbot, box, status]
    chatbot.clear(lambda: ([], [], _message_box(busy=False), ""), None, cleared, cancels=replying, **quiet)


def create_app(engine: Engine) -> gr.Blocks:
    with gr.Blocks(title="Ingot", analytics_enabled=False) as app:
        gr.HTML(f"<h2>Ingot</h2><p>{html.escape(engine.manifest.label)}</p>", padding=False)
        with gr.Tab("Chat"):
            _chat_tab(engine)
    return app


def launch(engine: Engine, port: int | None, open_browser: bool) -> tuple[gr.Blocks, str]:
    """Start serving in the background, and give the app and its address."""
    engine.check_chat()
    # The default theme would fetch web fonts.
    theme = gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["ui-monospace", "monospace"])
    app = create_app(engine)
    try:
        _, address, _ = app.launch(
            server_name=HOST,
            server_port=port,
            inbrowser=open_browser,
            theme=theme,
            css=markup.CSS,
            footer_links=[],
            share=False,
            ssr_mode=False,
            quiet=True,
            prevent_thread_lock=True,
        )
    except (OSError, OverflowError) as error:
        tried = port or "7860 and up"
        raise IngotError(f"Cannot listen on {HOST}, port {tried}. Choose another with --port.") from error
    return app, address
