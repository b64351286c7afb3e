"""Puts errors in a page's words: its own labels, and no advice about options that only a terminal has."""

import re
from collections.abc import Mapping

from ui.terminal.output import tell

_SENTENCE_END = re.compile(r"(?<=[.?]) (?=[A-Z`-])")
_QUOTED = re.compile(r""""[^"]*"|(?<!\w)'[^']*'""")
_FOR_A_TERMINAL = re.compile(r"(?<![\w-])--[a-z]|`(ingot|python) |streaming_llm|cache_slots")


def for_page(text: str, labels: Mapping[str, str]) -> str:
    """`labels` are those of the page's fields, by their names. If anything is left out, the terminal gets the whole."""
    labelled = text
    for name, label in labels.items():
        flag = f"--{name.replace('_', '-')}"
        labelled = re.sub(rf"^{name}(?= is )|(?<![\w'-]){flag}(?![\w-])", f"“{label}”", labelled)
    sentences = _SENTENCE_END.split(labelled)
    kept = [each for each in sentences if not _FOR_A_TERMINAL.search(_QUOTED.sub("", each))]
    if len(kept) < len(sentences):
        tell(text, faint=True)
        kept += ["The terminal that started Ingot has more advice."] * (len(kept) < 2)
    return " ".join(kept)
