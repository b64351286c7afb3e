"""What the tabs share: how events are declared, and the buttons inside our own HTML."""

from importlib.resources import files
from typing import Any

import gradio as gr

Values = dict[Any, Any]  # By component.
Updates = dict[Any, Any]

# Each page has its own jobs, so no event needs to wait for another page's.
QUIET: dict[str, Any] = {"show_progress": "hidden", "api_visibility": "private", "concurrency_limit": None}


def asset(name: str) -> str:
    return files("ui.web").joinpath(name).read_text(encoding="utf-8")


def typed_dropdown(choices: list[str], **options: Any) -> gr.Dropdown:
    """Return a dropdown that also takes any typed text, exactly. `dropdowns.js` sees to that."""
    return gr.Dropdown(choices, allow_custom_value=True, elem_classes=["typed"], **options)


def message_box(**options: Any) -> gr.Textbox:
    return gr.Textbox(show_label=False, max_lines=8, **options)


def box_buttons(submit_label: str, is_busy: bool) -> Any:
    """Return the update that gives a text box its submit button, or Stop while it is busy."""
    return gr.update(submit_btn=False if is_busy else submit_label, stop_btn="Stop" if is_busy else False)


def actions(name: str, within: str) -> gr.HTML:
    """Return HTML whose `click` event has the `action` and `value` of any `markup.button` in the element `within`."""
    return gr.HTML(elem_id=name, padding=False, js_on_load=f"const within = '#{within}';\n{asset('page.js')}")
