"""The page as it first loads. Gradio gives it its tabs, columns and theme, and none of its components holds any state.

The controls are the browser's own, which `page.js` fills and listens to by their names.
"""

from collections.abc import Iterable
from functools import partial
from html import escape

import gradio as gr

from aot.catalog import builtin_rows
from runtime.format.builds import PRECISIONS, QUANTIZATIONS
from runtime.placement.choice import AUTO
from runtime.system import hardware
from ui.web import comparison, markup, settings
from ui.web.actions import BUILD_LABELS
from ui.web.markup import button

_NO_TENANTS = (
    "This tab sends one prompt to several fine-tunes of one base. They are named when Ingot starts:"
    " docs/tenants.md tells how to make and load them."
)
_NOTICES = """<div id="notices"><p id="offline" class="error" role="alert"></p><p id="notice"></p>
    <div id="jobs"></div></div>"""
_html = partial(gr.HTML, padding=False, apply_default_css=False, js_on_load=None, elem_classes=["ingot"])


def create_app(tenants: list[str], device: str) -> gr.Blocks:
    with gr.Blocks(title="Ingot", analytics_enabled=False, fill_width=True) as app:
        _html(_NOTICES)
        with gr.Tabs(elem_id="tabs"):
            with gr.Tab("Chat", id="chat", render_children=True), gr.Row(elem_id="columns"):
                _html(_chat_list(), elem_id="left")
                _html(_conversation(), elem_id="middle")
                _html(_pickers(device) + _settings(), elem_id="right")
            with gr.Tab("Compare", id="compare", render_children=True):
                _html(_compare(tenants) if tenants else markup.note(_NO_TENANTS))
            with gr.Tab("Builds", id="builds", render_children=True):
                _html(_builds())
    return app


def _input(name: str, label: str, placeholder: str = "", more: str = "") -> str:
    attributes = f'name="{name}" aria-label="{label}" placeholder="{escape(placeholder)}" {more}'
    return f'<label><span>{label}</span><input {attributes} autocomplete="off"></label>'


def _select(name: str, label: str, choices: Iterable[tuple[str, str]], more: str = "") -> str:
    select = f'<select name="{name}" aria-label="{label}" {more}>{markup.options(choices)}</select>'
    return f"<label><span>{label}</span>{select}</label>"


def _area(name: str, label: str, placeholder: str = "", more: str = "") -> str:
    attributes = f'name="{name}" aria-label="{label}" placeholder="{escape(placeholder)}" {more}'
    return f'<textarea {attributes} dir="auto" rows="1" autocomplete="off"></textarea>'


def _tick(name: str, label: str, more: str = "") -> str:
    return f'<label class="tick"><input type="checkbox" name="{escape(name)}" {more}>{escape(label)}</label>'


def _plain(values: Iterable[str]) -> list[tuple[str, str]]:
    return [(each, each) for each in values]


def _chat_list() -> str:
    return f"""<nav aria-label="Chats">
        <div class="row">{button("New chat", "new")}{_tick("temporary", "Temporary", 'role="switch"')}</div>
        <details id="chat-list"><summary>Chats</summary>
            <input id="search" type="search" aria-label="Search chats" placeholder="Search" dir="auto" maxlength="1000">
            <div id="chats"></div>
        </details></nav>"""


def _conversation() -> str:
    return f"""<div id="conversation">
        <div id="chat" role="log" aria-label="Conversation" tabindex="0"></div>
        <div id="files"></div>
        <div class="composer">
            {button("Attach", "attach", title="Attach a text file")}<input id="file" type="file" multiple hidden>
            {_area("draft", "Message", "Ask something", 'data-submit="send"')}
            {_area("edited", "Edited message", more='data-submit="send"')}
            {button("Send", "send")}{button("Stop", "stop")}
        </div>
        <div id="status"></div></div>"""


def _pickers(first: str) -> str:
    devices = [each for backend in hardware.DRIVERS for each in hardware.devices(backend)]
    addresses = [(each.address, "cpu" if each.backend == "cpu" else f"{each.address} {each.name}") for each in devices]
    addresses = [(AUTO, AUTO), *addresses, *[(first, first)] * ("," in first)]
    return f"""<div class="panel">
        {_select("model", "Model", [], 'id="model"')}
        <input id="typed" aria-label="Another model" placeholder="Or a Hugging Face id, or a path" autocomplete="off">
        <div class="row">{_select("device", "Device", addresses)}
            {_select("quantization", "Quantization", _plain(QUANTIZATIONS))}</div>
        {button("Load", "load")}<div id="label"></div></div>"""


def _slider(name: str, slider: settings.Slider) -> str:
    bounds = f'min="{slider.lowest}" max="{slider.highest}" step="{slider.step}"'
    track = f'<input type="range" name="{name}" aria-label="{slider.label} slider" {bounds}>'
    return f'<div class="slider">{_input(name, slider.label)}{track}</div>'


def _settings() -> str:
    ways = [(value, label) for value, (label, _) in settings.THINKING.items()]
    return f"""<details class="panel"><summary>Settings</summary>
        <label><span>System prompt</span>{_area("system", "System prompt", "The model's own; or type none")}</label>
        {_select("thinking", "Thinking", ways)}{markup.note("For a model that can. The levels are gpt-oss's.")}
        {"".join(_slider(*each) for each in settings.SLIDERS.items())}
        {button("Use the model's sampling", "reset")}
        {_input("max_tokens", settings.LABELS["max_tokens"], "In tokens; the model's context")}
        {_input("seed", settings.LABELS["seed"], "A new one for each reply")}
        {_tick("tint", "Tint drafted tokens")}</details>"""


def _compare(tenants: list[str]) -> str:
    labels, everyone = comparison.LABELS, {comparison.BASE: "The base", **{each: each for each in tenants}}
    return f"""<div class="form">
        <fieldset class="row"><legend>Who answers</legend>
            {"".join(_tick(f"compare.who.{name}", label) for name, label in everyone.items())}</fieldset>
        <div class="composer">{_area("compare.prompt", labels["prompt"], "Ask them all", 'data-submit="compare"')}
            {button("Compare", "compare")}{button("Stop", "stop-comparing")}</div>
        <div class="row">
            {_input("compare.system", labels["system"], "Each one's own; or type none", 'dir="auto"')}
            {_input("compare.temperature", labels["temperature"])}
            {_input("compare.max_tokens", labels["max_tokens"], f"{comparison.USUAL_TOKENS} tokens")}</div>
        <div id="answers"></div></div>"""


def _builds() -> str:
    def select(name: str, values: Iterable[str]) -> str:
        usual, *others = values
        return _select(f"build.{name}", BUILD_LABELS[name], [("", usual), *_plain(others)])

    return f"""<div class="form"><div id="builds"></div><h3>Build another</h3>
        <div class="row">
            {_input("build.model", BUILD_LABELS["model"], "A name, an id or a path", 'list="rows"')}
            <datalist id="rows">{markup.options(_plain(builtin_rows()))}</datalist>
            {select("backend", hardware.DRIVERS)}
            {_input("build.target", BUILD_LABELS["target"], "What is here")}
            {select("quantization", QUANTIZATIONS)}{select("precision", PRECISIONS)}
        </div><div>{button("Build", "build")}</div></div>"""
