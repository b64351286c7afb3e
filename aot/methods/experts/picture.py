"""Shows a build's expert widths as JSON, as SVG, and as text for a terminal. Layers run across, and experts down."""

import json
from collections.abc import Sequence
from pathlib import Path
from statistics import mean

from aot.methods.experts.allocation import ExpertStatistics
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
    for layer, layer_widths in enumerate(widths):
        x = _LEFT + _CELL * layer
        parts.append(text(x + _CELL / 2, _TOP - 10, layer))
        for expert, bits in enumerate(layer_widths):
            y = _TOP + _CELL * expert
            shade = _SHADES[min(bits, len(_SHADES)) - 1]
            parts.append(f'<rect x="{x}" y="{y}" width="{_CELL}" height="{_CELL}" fill="{shade}" stroke="#fff"/>')
            parts.append(text(x + _CELL / 2, y + _CELL / 2, bits, colour="#fff" if bits > 2 else "#222"))
    size = f'width="{right}" height="{bottom}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([opening, f"<title>{title(widths)}</title>", f'<rect {size} fill="#fff"/>', *parts, "</svg>\n"])


def save(widths: Widths, statistics: Sequence[ExpertStatistics], folder: Path) -> None:
    """Write the JSON file and the picture. The file has a line for each layer, so that the widths are easy to edit."""
    tables = {"bits": widths} | dict(zip(ExpertStatistics._fields, zip(*statistics, strict=True), strict=False))
    fields = [f'"{name}": [\n  ' + ",\n  ".join(map(json.dumps, each)) + "\n]" for name, each in tables.items()]
    (folder / ALLOCATION_FILE).write_text(f'{{"format_version": {FORMAT_VERSION}, {", ".join(fields)}}}\n')
    (folder / PICTURE_FILE).write_text(as_svg(widths))
