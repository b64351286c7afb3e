"""A build's expert widths as data, as a picture, and as text for a terminal. Layers run across, and experts down."""

import json
from collections.abc import Sequence
from pathlib import Path
from statistics import mean

from aot.methods.experts.allocation import Statistics
from runtime.format.manifest import ALLOCATION_FILE, PICTURE_FILE

Widths = Sequence[Sequence[int]]  # For each layer and expert.

FORMAT_VERSION = 1
_CELL, _LEFT, _TOP = 22, 70, 56
_SHADES = ("#fdf0d5", "#8ecae6", "#1d6a96", "#123f63")  # For 1, 2, 3, and more bits.
_BLOCKS = "░▒▓█"


def title(widths: Widths) -> str:
    return f"Bits of each expert: {mean(map(mean, widths)):.2f} on average"


def as_text(widths: Widths, shaded: bool = False) -> str:
    def cell(bits: int) -> str:
        return f"{_BLOCKS[min(bits, len(_BLOCKS)) - 1] if shaded else ' '}{bits}"

    numbers = "".join(f"{layer:>2}      " for layer in range(0, len(widths), 4)).rstrip()
    rows = [f"expert {expert:<3}{''.join(map(cell, each))}" for expert, each in enumerate(zip(*widths, strict=True))]
    return "\n".join([title(widths), f"layer     {numbers}", *rows])


def as_svg(widths: Widths) -> str:
    right, bottom = max(_LEFT + _CELL * (len(widths) + 1), 300), _TOP + _CELL * len(widths[0]) + 10

    def text(x: float, y: float, words: object, anchor: str = "middle", colour: str = "#222") -> str:
        return f'<text x="{x:g}" y="{y + 4:g}" text-anchor="{anchor}" fill="{colour}">{words}</text>'

    parts = [text(8, 16, title(widths), "start"), text(_LEFT - 8, _TOP - 10, "layer", "end")]
    parts += [text(_LEFT - 8, _TOP + _CELL * (at + 0.5), f"expert {at}", "end") for at in range(len(widths[0]))]
    for layer, own in enumerate(widths):
        parts.append(text((x := _LEFT + _CELL * layer) + _CELL / 2, _TOP - 10, layer))
        for expert, bits in enumerate(own):
            y, shade = _TOP + _CELL * expert, _SHADES[min(bits, len(_SHADES)) - 1]
            parts.append(f'<rect x="{x}" y="{y}" width="{_CELL}" height="{_CELL}" fill="{shade}" stroke="#fff"/>')
            parts.append(text(x + _CELL / 2, y + _CELL / 2, bits, colour="#fff" if bits > 2 else "#222"))
    size = f'width="{right}" height="{bottom}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([opening, f"<title>{title(widths)}</title>", f'<rect {size} fill="#fff"/>', *parts, "</svg>\n"])


def save(widths: Widths, statistics: Sequence[Statistics], folder: Path) -> None:
    """A line for each layer, so that the widths are easy to edit."""
    tables = {"bits": widths} | dict(zip(Statistics._fields, zip(*statistics, strict=True), strict=False))
    fields = [f'"{name}": [\n  ' + ",\n  ".join(map(json.dumps, each)) + "\n]" for name, each in tables.items()]
    (folder / ALLOCATION_FILE).write_text(f'{{"format_version": {FORMAT_VERSION}, {", ".join(fields)}}}\n')
    (folder / PICTURE_FILE).write_text(as_svg(widths))
