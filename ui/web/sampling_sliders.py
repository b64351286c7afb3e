"""The Chat tab's sampling settings. Each follows the loaded model's default until the user changes it."""

import json
from collections.abc import Mapping
from typing import Any

import gradio as gr

from runtime.scheduler.sampling import Sampling
from ui.web.page import Values

_SLIDERS = {  # Label, lowest, highest and step.
    "temperature": ("Temperature", 0, 2, 0.01),
    "top_p": ("Top-p", 0, 1, 0.01),
    "top_k": ("Top-k", 0, 200, 1),
    "min_p": ("Min-p", 0, 1, 0.01),
    "repetition_penalty": ("Repetition penalty", 1, 2, 0.01),
    "presence_penalty": ("Presence penalty", -2, 2, 0.01),
    "frequency_penalty": ("Frequency penalty", -2, 2, 0.01),
}


def defaults_text(defaults: Mapping[str, float]) -> str:
    """Return what `SamplingSliders.defaults` is to hold for a model with these defaults."""
    return json.dumps(Sampling().resolve(defaults)._asdict())


class SamplingSliders:
    """Sliders that only show values. A reply gets those in `chosen`, each of which is empty until its slider moves.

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
