"""The Gradio app. A conversation lives in its browser; the engine keeps only a cache."""

import html
from collections.abc import Iterator
from contextlib import closing
from itertools import pairwise
from typing import Any

import gradio as gr

from runtime import Engine, IngotError, Reply, Sampling
from ui.terminal import opening

HOST = "127.0.0.1"


def _messages(history: list[dict[str, Any]]) -> list[dict[str, str]]:
    """A turn that got no reply, because it was refused or stopped at once, is left out."""
    turns = [{"role": each["role"], "content": "".join(part["text"] for part in each["content"])} for each in history]
    answered = [pair for pair in pairwise(turns) if [each["role"] for each in pair] == ["user", "assistant"]]
    return [turn for pair in answered for turn in pair]


def _status(reply: Reply, engine: Engine) -> str:
    used = min(reply.prompt_tokens + len(reply.token_ids), engine.max_tokens)
    parts = [f"{reply.steps / reply.decode_seconds:.1f} tokens/s"] if reply.steps else []
    parts += [f"first token after {reply.prefill_seconds:.2f} s", f"{used} of {engine.max_tokens} tokens of context"]
    return " · ".join(parts + ["cut off at the token limit"] * (reply.finish_reason == "length"))


def create_app(engine: Engine) -> gr.Blocks:
    def respond(
        message: str, history: list[dict[str, Any]], system: str, temperature: float, top_p: float, max_tokens: int
    ) -> Iterator[tuple[str, str]]:
        messages = [*opening(system.strip() or None), *_messages(history), {"role": "user", "content": message}]
        try:
            sampling = Sampling(temperature=temperature, top_p=top_p)
            with closing(engine.chat(messages, sampling, max_tokens=int(max_tokens))) as reply:
                for _ in reply:
                    yield reply.text, _status(reply, engine)
                yield reply.text, _status(reply, engine)
        except IngotError as error:
            raise gr.Error(html.escape(str(error)), print_exception=False) from error

    defaults = Sampling()
    with gr.Blocks(title="Ingot", analytics_enabled=False) as app:
        gr.HTML(f"<h2>Ingot</h2><p>{html.escape(engine.manifest.label)}</p>", padding=False)
        with gr.Tab("Chat"):
            status = gr.Markdown(render=False, elem_id="status")
            with gr.Accordion("Settings", open=False, render=False) as settings:
                controls = [
                    gr.Textbox("", label="System prompt", placeholder="The model's own"),
                    gr.Slider(0, 2, defaults.temperature, step=0.05, label="Temperature"),
                    gr.Slider(0, 1, defaults.top_p, step=0.01, label="Top-p"),
                    gr.Slider(1, engine.max_tokens, min(1024, engine.max_tokens), step=1, label="Longest reply"),
                ]
            gr.ChatInterface(
                respond,
                chatbot=gr.Chatbot(height="62vh", show_label=False, buttons=["copy"], allow_tags=True),
                textbox=gr.Textbox(
                    placeholder="Ask something", show_label=False, submit_btn=True, stop_btn=True, autofocus=True
                ),
                additional_inputs=[*controls],
                additional_inputs_accordion=settings,
                additional_outputs=[status],
                analytics_enabled=False,
                api_name="chat",
            )
            status.render()
    return app


def serve(engine: Engine, port: int | None, open_browser: bool) -> None:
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
            footer_links=[],
            share=False,
            ssr_mode=False,
            quiet=True,
            prevent_thread_lock=True,
        )
    except (OSError, OverflowError) as error:
        raise IngotError(
            f"Cannot listen on {HOST}, port {port or '7860 and up'}. Choose another with --port."
        ) from error
    print(f"Chat at {address} (Ctrl-C to stop)", flush=True)
    app.block_thread()
