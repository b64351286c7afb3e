"""The values that each sampling setting may have. The builder checks a model's defaults too, without NumPy."""

from collections.abc import Mapping
from numbers import Integral, Real
from typing import Any

from runtime.system.errors import IngotError

_RANGES: dict[str, tuple[Any, float, float]] = {
    "temperature": (Real, 0, 100),
    "top_k": (Integral, 0, 2**31 - 1),
    "top_p": (Real, 0, 1),
    "min_p": (Real, 0, 1),
    "repetition_penalty": (Real, 0.01, 100),
    "presence_penalty": (Real, -2, 2),
    "frequency_penalty": (Real, -2, 2),
    "seed": (Integral, 0, 2**64 - 1),
}
MODEL_SETTINGS = tuple(name for name in _RANGES if name != "seed")  # Those that a model may give defaults for.


def check_setting(name: str, value: object) -> None:
    kind, low, high = _RANGES[name]
    if not (isinstance(value, kind) and low <= value <= high):
        meaning = "a whole number" if kind is Integral else "a number"
        raise IngotError(f"{name} is {value!r:.100}, but must be {meaning} from {low} to {high}.")


def check_defaults(defaults: Mapping[str, object]) -> None:
    """Refuse a model's default settings unless each has a known name and is in its range."""
    for name, value in defaults.items():
        if name not in MODEL_SETTINGS:
            raise IngotError(f"{name!r:.100} is no sampling setting. They are {', '.join(MODEL_SETTINGS)}.")
        check_setting(name, value)
