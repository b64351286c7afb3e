"""Renders the page's HTML and escapes all text. Gradio's own renderer would let a message's tags and images through."""

from collections.abc import Iterable
from functools import lru_cache
from html import escape
from itertools import chain, pairwise

from markdown_it import MarkdownIt
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_by_name
from pygments.util import ClassNotFound

from ui.chat.status import CacheUsage, thought_label
from ui.web.jobs import PageJob

Spans = tuple[tuple[int, int], ...]

_LONGEST_COLOURED = 20_000  # Characters. A reply is coloured again at every redraw.


def button(label: str, action: str, value: object = "", confirm: str = "") -> str:
    """Return a button that `page.js` handles. Within a chat, Gradio's sanitizer drops `confirm`."""
    data = f'name="{action}" value="{escape(str(value))}" data-confirm="{escape(confirm)}"'
    return f'<button class="action" {data}>{label}</button>'


def _code_block(code: str, language: str, _: str) -> str:
    try:
        lexer = get_lexer_by_name(language if len(code) < _LONGEST_COLOURED else "text", stripnl=False)
        body = highlight(code, lexer, HtmlFormatter(nowrap=True, classprefix="code-"))
    except ClassNotFound:
        body = escape(code)
    return f"<pre>{button('Copy', 'copy', code)}<code>{body}</code></pre>"


def code_colours() -> str:
    styles = {"default": ":is(#chat, #answers)", "github-dark": ".dark :is(#chat, #answers)"}
    formatters = {scope: HtmlFormatter(style=name, classprefix="code-") for name, scope in styles.items()}
    return "\n".join(rule for scope, each in formatters.items() for rule in each.get_token_style_defs(scope))


# An image would make the browser fetch an address of the model's choosing.
_MARKDOWN = MarkdownIt("js-default", {"highlight": _code_block, "breaks": True}).disable("image")


def _reply(text: str) -> str:
    return _MARKDOWN.render(text) or '<p class="absent">No reply.</p>'


def _folded(name: str, thought: str, is_thinking: bool) -> str:
    """Return a thought, folded. By its `name`, `page.js` keeps it open through a redraw."""
    summary = f"<summary>{thought_label(thought, is_thinking)}</summary>"
    text = f'<div class="verbatim">{escape(thought)}</div>'
    return f'<details class="thought" name="{escape(name)}">{summary}{text}</details>' if thought else ""


def column(name: str, text: str, footer: str, thought: str = "", is_thinking: bool = False) -> str:
    """Return one column of the Compare tab."""
    heading = f"<header><h3>{escape(name)}</h3>{button('Copy', 'copy', text)}</header>"
    body = _folded(f"column {name}", thought, is_thinking) + _reply(text)
    return f'<section>{heading}<div class="text">{body}</div>{footer}</section>'


def _tinted(text: str, spans: Spans) -> str:
    """Mark the accepted draft tokens, in plain text, since a token may end in the middle of Markdown's syntax."""
    parts = [escape(text[start:stop]) for start, stop in pairwise([0, *chain(*spans), len(text)])]
    marked = (f"<mark>{each}</mark>" if number % 2 and each else each for number, each in enumerate(parts))
    return f'<div class="verbatim">{"".join(marked)}</div>'


def bubble(number: int, text: str, mark: str, spans: Spans, thought: str = "", is_thinking: bool = False) -> str:
    """Return a chat's message, with its button. Those with an odd number are replies."""
    if number % 2:
        body = _folded(f"message {number}", thought, is_thinking) + (_tinted(text, spans) if spans else _reply(text))
        action = button("Copy", "copy", text)
    else:
        body = f'<div class="verbatim">{escape(text)}</div>'
        action = button("Edit", "edit", number // 2)
    tools = f'<div class="tools"><span>{mark}</span>{action}</div>'
    html = f'<div class="text {mark.replace(" ", "-")}">{body}</div>{tools}'
    return html.replace("\n", "&#10;").replace("\t", "&#9;")  # Gradio would strip the indentation.


finished_bubble = lru_cache(4096)(bubble)


def gauge(state: CacheUsage) -> str:
    widths = {"sinks": state.sinks, "recent": state.held - state.sinks}
    bars = "".join(f'<i class="{name}" style="width:{count / state.size:.2%}"></i>' for name, count in widths.items())
    role = f'role="meter" aria-label="Cache" aria-valuemin="0" aria-valuemax="{state.size}"'
    hint = "The dark part is never evicted: the first tokens, with the system prompt."
    kind = "gauge evicting" if state.evicted else "gauge"
    meter = f'<div {role} aria-valuenow="{state.held}">{bars}</div>'
    return f'<div class="{kind}" title="{hint}">{meter}<span>{state}</span></div>'


def note(text: str, kind: str = "note") -> str:
    return f'<p class="{kind}" role="{"alert" if kind == "error" else "status"}">{escape(text)}</p>'


def progress(job: PageJob | None) -> str:
    """Show what a job is doing, or how it failed."""
    if not job:
        return ""
    parts = [note(each, "warning") for each in job.warnings]
    if job.error:
        parts.append(note(job.error, "error"))
    text, fraction = job.activity
    if text:
        value = "" if fraction is None else f'value="{fraction:.3f}"'
        parts.append(f'<div class="working"><progress {value}></progress>{note(text)}</div>')
    return "".join(parts)


def table(headings: Iterable[str], rows: Iterable[tuple[Iterable[str], str]]) -> str:
    """Return a table. Each row is its cells' texts, and the HTML of its buttons."""
    head = "".join(f"<th>{each}</th>" for each in [*headings, ""])
    lines = ("".join(f"<td>{escape(each)}</td>" for each in texts) + f"<td>{buttons}</td>" for texts, buttons in rows)
    body = "".join(f"<tr>{each}</tr>" for each in lines)
    return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
