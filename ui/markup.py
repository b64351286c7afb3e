"""Turns a conversation into HTML for the page. Gradio's own renderer would let a message's tags and images through."""

import html
from collections.abc import Sequence

from markdown_it import MarkdownIt

from runtime.template import Message

CSS = ".verbatim { white-space: pre-wrap; overflow-wrap: anywhere }"

# An image would make the browser fetch an address of the model's choosing.
_MARKDOWN = MarkdownIt("js-default").disable("image")


def _to_html(message: Message) -> str:
    text = message["content"]
    page = (
        _MARKDOWN.render(text) if message["role"] == "assistant" else f'<div class="verbatim">{html.escape(text)}</div>'
    )
    return page.strip().replace("\n", "&#10;").replace("\t", "&#9;")  # Gradio would strip the indentation.


def bubbles(messages: Sequence[Message]) -> list[dict[str, str]]:
    return [{"role": message["role"], "content": _to_html(message)} for message in messages]
