"""The Chat tab's components. `chat_tab.py` gives them their events."""

import json
from collections.abc import Mapping
from typing import Any

import gradio as gr

from runtime.format.builds import QUANTIZATIONS
from runtime.scheduler.sampling import Sampling
from runtime.system import hardware
from runtime.text.thoughts import Thinking
from ui.chat.models import ModelPool
from ui.web.page import Values, actions, message_box, typed_dropdown

_SLIDERS = {  # Label, lowest, highest and step.
    "temperature": ("Temperature", 0, 2, 0.01),
    "top_p": ("Top-p", 0, 1, 0.01),
    "top_k": ("Top-k", 0, 200, 1),
    "min_p": ("Min-p", 0, 1, 0.01),
    "repetition_penalty": ("Repetition penalty", 1, 2, 0.01),
    "presence_penalty": ("Presence penalty", -2, 2, 0.01),
    "frequency_penalty": ("Frequency penalty", -2, 2, 0.01),
}
THINKING = {
    "The model's way": Thinking(),
    "On": Thinking(enabled=True),
    "Off": Thinking(enabled=False),
    **{each.capitalize(): Thinking.of_effort(each) for each in ("low", "medium", "high")},
}


class ChatLayout:
    def __init__(self, models: ModelPool) -> None:
        self._models = models
        with gr.Row():
            with gr.Column(scale=3, min_width=320, elem_id="conversation"):
                self._lay_out_conversation()
            with gr.Column(scale=1, min_width=300, elem_id="side"):
                self._lay_out_pickers()
                self._lay_out_settings()
                self._lay_out_saved()

    def _lay_out_conversation(self) -> None:
        self._chat = gr.Chatbot(
            elem_id="chat",
            height="calc(100vh - 200px)",
            min_height=280,
            show_label=False,
            buttons=[],
            render_markdown=False,
            latex_delimiters=[],
            placeholder="The model runs on this machine, and your messages stay here.",
        )
        self._box = message_box(
            label="Message", placeholder="Ask something", submit_btn="Send", autofocus=True, elem_id="box"
        )
        self._status = actions("status", within="conversation")
        self._snapshot = gr.Textbox(visible="hidden")

    def _lay_out_pickers(self) -> None:
        first = self._models.first
        devices = [each for backend in hardware.DRIVERS for each in hardware.devices(backend)]
        addresses = [("cpu" if e.backend == "cpu" else f"{e.address} {e.name}", e.address) for e in devices]
        with gr.Group():
            hint = "Or type a Hugging Face id or a folder"
            self.model = typed_dropdown(self._models.names(), value=first.model, label="Model", info=hint)
            with gr.Row():
                self.device = gr.Dropdown(addresses, value=first.device, label="Device", min_width=150, scale=3)
                self.quantization = gr.Dropdown(
                    QUANTIZATIONS,
                    value=first.quantization,
                    label="Quantization",
                    interactive=not self._models.build_folder(first.model),
                    min_width=110,
                    scale=2,
                )
        with gr.Row():
            self._load = gr.Button("Load", size="md", min_width=80)
            self._new = gr.Button("New chat", size="md", min_width=80)
        self._label = gr.HTML(elem_id="label", padding=False)

    def _lay_out_settings(self) -> None:
        # Gradio 6.34 makes a closed accordion's fields when it is first opened, and resets them a frame later, which
        # loses what was typed meanwhile. So this one starts open and unseen, and is folded once the page has loaded.
        with gr.Accordion("Settings", open=True, elem_classes=["unfolded"]) as self._settings_panel:
            self._system = gr.Textbox("", label="System prompt", placeholder="The model's own; or type none", lines=2)
            hint = "For a model that can. The levels are gpt-oss's"
            self._thinking = gr.Dropdown(list(THINKING), value=next(iter(THINKING)), label="Thinking", info=hint)
            self._sampling = SamplingSliders()
            hint = "In tokens; 0 is the model's context"
            self._max_tokens = gr.Number(0, precision=0, label="Longest reply", info=hint)
            self._seed = gr.Number(-1, precision=0, label="Seed", info="-1 is a new one for each reply")
            self._tint = gr.Checkbox(label="Tint drafted tokens", info="Those that were accepted, and so saved a step")

    def _lay_out_saved(self) -> None:
        with gr.Accordion("Saved chats", open=True):
            with gr.Row(equal_height=True):
                self._name = gr.Textbox(label="Name", placeholder="Name this chat", max_lines=1, container=False)
                self._save = gr.Button("Save", size="md", scale=0, min_width=80)
            self._saved = typed_dropdown([], value=None, label="Saved chat")
            with gr.Row():
                self._open = gr.Button("Open", size="md", min_width=80)
                self._delete = gr.Button("Delete", size="md", min_width=80)
            self._saving = gr.HTML(elem_id="saving", padding=False)


def defaults_text(defaults: Mapping[str, float]) -> str:
    """Return what `SamplingSliders.defaults` is to hold for a model with these defaults."""
    return json.dumps(Sampling().resolve(defaults)._asdict())


class SamplingSliders:
    """The sampling settings. Each follows the loaded model's default until the user changes it.

    The sliders only show values. A reply gets those in `chosen`, each of which is empty until its slider moves.
    The browser keeps the two in step by itself, so a model that ends loading cannot undo a change made meanwhile.
    """

    def __init__(self) -> None:
        self.defaults = gr.Textbox(visible="hidden")
        self.chosen = {name: gr.Textbox("", visible="hidden") for name in _SLIDERS}  # An empty Number becomes 0.
        self._sliders = {name: self._slider(name) for name in _SLIDERS}
        reset = gr.Button("Use the model's sampling", size="sm")
        chosen = list(self.chosen.values())
        forget = reset.click(None, None, chosen, js=f"() => {json.dumps([''] * len(chosen))}")
        for name, slider in self._sliders.items():
            for event in (self.defaults.change, forget.then):
                event(None, [self.chosen[name], self.defaults], slider, js=_show(name))

    def named(self, values: Values) -> dict[str, Any]:
        """Return the settings as `Sampling` takes them."""
        return {name: json.loads(values[each] or "null") for name, each in self.chosen.items()}

    def _slider(self, name: str) -> gr.Slider:
        label, lowest, highest, step = _SLIDERS[name]
        usual = getattr(Sampling().resolve({}), name)
        chosen = self.chosen[name]
        slider = gr.Slider(lowest, highest, usual, step=step, label=label, buttons=[], interactive=True)
        slider.input(None, slider, chosen, js="value => `${value ?? 0}`")
        # Gradio moves a typed number into the slider's range when the field is left, and counts that as no input.
        slider.change(None, [slider, chosen], chosen, js="(value, chosen) => chosen && `${value ?? 0}`")
        return slider


def _show(name: str) -> str:
    """Return the script that shows a setting's value. The slider grows to hold a default that is out of its range."""
    _, lowest, highest, _ = _SLIDERS[name]
    return f"""(chosen, defaults) => {{
        if (!defaults) return {{ __type__: "update" }};
        const value = chosen ? Number(chosen) : JSON.parse(defaults).{name};
        return {{ __type__: "update", value, minimum: Math.min({lowest}, value), maximum: Math.max({highest}, value) }};
    }}"""
