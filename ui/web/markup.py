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
from ui.web import messages
from ui.web.jobs import Job

Spans = tuple[tuple[int, int], ...]

_LONGEST_COLOURED = 20_000  # Characters. A reply is coloured again at every redraw.


def button(label: str, action: str, value: object = "", confirm: str = "", name: str = "", title: str = "") -> str:
    """Return a button that `page.js` handles. It asks `confirm` first. `title` names one whose label is a symbol."""
    data = {
        "data-action": action,
        "value": value,
        "name": name,
        "data-confirm": confirm,
        "title": title,
        "aria-label": title,
    }
    attributes = " ".join(f'{key}="{escape(str(each))}"' for key, each in data.items() if each != "")
    return f"<button {attributes}>{escape(label)}</button>"


def _code_block(code: str, language: str, _: str) -> str:
    try:
        lexer = get_lexer_by_name(language if len(code) < _LONGEST_COLOURED else "text", stripnl=False)
        body = highlight(code, lexer, HtmlFormatter(nowrap=True, classprefix="code-"))
    except ClassNotFound:
        body = escape(code)
    return f"<pre dir='ltr'>{button('Copy', 'copy', code)}<code>{body}</code></pre>"


def code_colours() -> str:
    styles = {"default": ".text", "github-dark": ".dark .text"}
    formatters = {scope: HtmlFormatter(style=name, classprefix="code-") for name, scope in styles.items()}
    return "\n".join(rule for scope, each in formatters.items() for rule in each.get_token_style_defs(scope))


# An image would make the browser fetch an address of the model's choosing.
_MARKDOWN = MarkdownIt("js-default", {"highlight": _code_block, "breaks": True}).disable("image")


def _reply(text: str) -> str:
    tokens = _MARKDOWN.parse(text)
    for each in tokens:
        if each.nesting == 1 and not each.level:  # Each block runs in the direction of its own first letter.
            each.attrSet("dir", "auto")
    return _MARKDOWN.renderer.render(tokens, _MARKDOWN.options, {}) or '<p class="absent">No reply.</p>'


def _verbatim(html: str) -> str:
    return f'<div class="verbatim" dir="auto">{html}</div>'


def _folded(summary: str, text: str, kind: str = "thought") -> str:
    return (
        f'<details class="{kind}"><summary>{escape(summary)}</summary>{_verbatim(escape(text))}</details>'
        if text
        else ""
    )


def column(name: str, text: str, notes: str, error: str, thought: str) -> str:
    """Return one column of the Compare tab."""
    heading = f"<header><h3>{escape(name)}</h3>{button('Copy', 'copy', text)}</header>"
    body = _folded(thought_label(thought), thought) + _reply(text)
    return f'<section>{heading}<div class="text">{body}</div>{note(error, "error") if error else note(notes)}</section>'


def _tinted(text: str, spans: Spans) -> str:
    """Mark the accepted draft tokens, in plain text, since a token may end in the middle of Markdown's syntax."""
    parts = [escape(text[start:stop]) for start, stop in pairwise([0, *chain(*spans), len(text)])]
    marked = (f"<mark>{each}</mark>" if number % 2 and each else each for number, each in enumerate(parts))
    return _verbatim("".join(marked))


def bubble(
    number: int,
    text: str,
    mark: str,
    spans: Spans,
    thought: str = "",
    is_thinking: bool = False,
    can_retry: bool = False,
) -> str:
    """Return a chat's message, with its buttons. Those with an odd number are replies."""
    if number % 2:
        body = _folded(thought_label(thought, is_thinking), thought) + (_tinted(text, spans) if spans else _reply(text))
        buttons = button("Copy", "copy", text) + button("Retry", "retry") * can_retry
    else:
        files, typed = messages.split(text)
        body = "".join(_folded(_file_label(each), each.text, "file") for each in files) + _verbatim(escape(typed))
        buttons = button("Edit", "edit", number // 2) * (mark != "waiting")
    tools = f'<div class="tools"><span>{mark}</span>{buttons}</div>'
    role = ("user", "assistant")[number % 2]
    return f'<article class="{role}"><div class="text {mark.replace(" ", "-")}">{body}</div>{tools}</article>'


finished_bubble = lru_cache(4096)(bubble)


def _file_label(file: messages.Attachment) -> str:
    return f"{file.name}, {len(file.text):,} characters"


def file_chip(index: int, file: messages.Attachment) -> str:
    remove = button("✕", "detach", index, title=f"Remove {file.name}")
    return f'<span class="chip"><bdi>{escape(_file_label(file))}</bdi>{remove}</span>'


def chat_line(name: str, is_shown: bool, is_busy: bool) -> str:
    rename = button("✎", "rename", name=name, title=f"Rename {name}")
    delete = button("✕", "delete", name=name, title=f"Delete {name}", confirm=f"Delete the chat “{name}”?")
    state = f'aria-current="{str(is_shown).lower()}" aria-busy="{str(is_busy).lower()}"'
    return f"<li {state}>{button(name, 'open', name=name)}{rename}{delete}</li>"


def options(choices: Iterable[tuple[str, str]]) -> str:
    """Return a list's options, from their values and their labels."""
    return "".join(f'<option value="{escape(value)}">{escape(label)}</option>' for value, label in choices)


def option_group(label: str, choices: list[tuple[str, str]]) -> str:
    return f'<optgroup label="{label}">{options(choices)}</optgroup>' if choices else ""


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


def progress(job: Job | None) -> str:
    """Show what a job is doing, or how it failed."""
    if not job:
        return ""
    parts = [note(each, "warning") for each in job.warnings]
    if job.error:
        parts.append(note(job.error, "error"))
    text, fraction = job.activity
    if text:
        value = "" if fraction is None else f'value="{fraction:.3f}"'
        parts.append(f'<div class="row"><progress {value}></progress>{note(text)}</div>')
    return "".join(parts)


def table(headings: Iterable[str], rows: Iterable[tuple[Iterable[str], str]]) -> str:
    """Return a table. Each row is its cells' texts, and the HTML of its buttons."""
    labels = list(headings)
    head = "".join(f"<th>{each}</th>" for each in [*labels, ""])
    lines = (
        "".join(f'<td data-label="{label}">{escape(text)}</td>' for label, text in zip(labels, texts, strict=True))
        + f"<td>{buttons}</td>"
        for texts, buttons in rows
    )
    body = "".join(f"<tr>{each}</tr>" for each in lines)
    return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
