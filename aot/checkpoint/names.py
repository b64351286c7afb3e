"""The names that tensors are read under: a text model's own, with experts as in the published Mixtrals."""

import re
from collections.abc import Callable

from runtime.format.layout import MOE_BLOCK, ROUTER_NORM

Rename = Callable[[str], str | None]

EXPERT_NAMES = {"gate": "w1", "up": "w3", "down": "w2"}
_UNUSED = re.compile(r"(model\.)?(vision_|visual\.|mtp\.|audio_|embed_vision|embed_audio|multi_modal_)")
_RENAMES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"^(model\.)?language_model\.(?=lm_head\.)", ""),
        (r"^(model\.)?language_model\.(model\.)?", "model."),
        (r"^(?=(embed_tokens|layers|norm)\.)", "model."),  # A model that was saved without its head.
        (r"(?<=\d\.)(mlp\.)?experts\.", f"{MOE_BLOCK}.experts."),
        (r"(?<=\d\.)(mlp\.gate|mlp\.router|router\.proj)\.", f"{MOE_BLOCK}.gate."),
        (r"(?<=\d\.)router\.scale$", f"{ROUTER_NORM}.weight"),
        *((rf"(\.experts\.\d+\.){part}_proj\.", rf"\1{name}.") for part, name in EXPERT_NAMES.items()),
    ]
]


def usual_name(stored: str) -> str | None:
    """Return a stored tensor's name, or None if it is for images, for sound or for predicting further tokens."""
    if _UNUSED.match(stored):
        return None
    for pattern, replacement in _RENAMES:
        stored = pattern.sub(replacement, stored)
    return stored


def further_token_name(stored: str) -> str | None:
    """Do as `usual_name` for a multi-token head, whose tensors then read as those of a model of one layer."""
    found = re.fullmatch(r"(?:model\.)?mtp\.(.+)", stored)
    return usual_name(f"model.{found[1]}") if found else None
