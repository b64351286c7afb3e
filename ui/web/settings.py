"""A chat's settings, as the page's fields hold them. Each is text, and an empty one leaves the choice to the model."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from runtime import IngotError, Sampling, Thinking

Fields = Mapping[str, str]


class Slider(NamedTuple):
    label: str
    lowest: float
    highest: float
    step: float = 0.01


SLIDERS = {
    "temperature": Slider("Temperature", 0, 2),
    "top_p": Slider("Top-p", 0, 1),
    "top_k": Slider("Top-k", 0, 200, 1),
    "min_p": Slider("Min-p", 0, 1),
    "repetition_penalty": Slider("Repetition penalty", 1, 2),
    "presence_penalty": Slider("Presence penalty", -2, 2),
    "frequency_penalty": Slider("Frequency penalty", -2, 2),
}
LABELS = {name: each.label for name, each in SLIDERS.items()} | {"max_tokens": "Longest reply", "seed": "Seed"}
NAMES = (*LABELS, "thinking", "tint")
THINKING = {
    "": ("The model's way", Thinking()),
    "on": ("On", Thinking(enabled=True)),
    "off": ("Off", Thinking(enabled=False)),
    **{each: (each.capitalize(), Thinking.of_effort(each)) for each in ("low", "medium", "high")},
}


def among(fields: Fields) -> dict[str, str]:
    """Return those of the fields that are settings."""
    return {name: value for name, value in fields.items() if name in NAMES}


def number(fields: Fields, name: str) -> Any:
    """Return a field's number, or None if it is empty. Its range is for the engine to check."""
    if not (text := fields.get(name, "").strip()):
        return None
    try:
        return int(text) if text.lstrip("-").isdecimal() else float(text)
    except ValueError:
        raise IngotError(f"{name} is {text!r:.40}, which is no number. Type one, or leave it empty.") from None


def reply_options(fields: Fields) -> dict[str, Any]:
    """Return the arguments of `Conversation.say`."""
    return {
        "sampling": Sampling(**{name: number(fields, name) for name in (*SLIDERS, "seed")}),
        "thinking": THINKING.get(fields.get("thinking", ""), THINKING[""])[1],
        "max_tokens": number(fields, "max_tokens"),
    }
