"""The layout of a Linear that skips inputs. It has the codes and scales of `formats.py`, stored input by input.

Each projection's rows are cut into panels. In a panel, an input's weights are a run of 64-byte lines, so pruning the
input leaves whole lines unread. Panels follow one another in one flat tensor, as do their scales.

    bits      a panel's weight                rows in a line    its scales
    4         uint8 [inputs, lines, 64]       128               f16 [groups, rows]
    8         int8  [inputs, lines, 64]       64                f16 [groups, rows]
    f16, f32  float [inputs, rows]            32, 16            none

In a format with zeros, a group's follow its scales. Other formats are held in one of these.
Byte `16a + 4b + i` of a quantized line is row `16b + 4a + i`, and its high nibble in 4 bits is 64 rows on. Interleaving
four inputs' lines, which vector units do within each 16 bytes, then gives rows in order.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from aot.quant.formats import FORMATS, Format, scaled, smallest_holding, values_of
from runtime.format.layout import GROUP, round_up

LINE = 64  # Bytes.
# Long runs are skipped best, since a processor reads a little past the end of each. Narrow panels feed more cores.
_MOST_LINES = {4: 12, 8: 24, 16: 48, 32: 48}  # By bits.
_ALIASING = 16  # Runs of a multiple of so many lines would all fall in the same few sets of a cache.
_ENOUGH_SHARES = 8
_FEWEST_GROUPS = 32  # In a stretch. Each stretch's sums are written out and read again.


def for_panels(*forms: Format) -> Format:
    """The smallest format that has panels and holds these."""
    choices = [each for each in FORMATS.values() if each.bits in _MOST_LINES and each.span == 1]
    held = forms[0] if set(forms) == {forms[0]} and forms[0] in choices else smallest_holding(forms, choices)
    assert held
    return held


class Panel(NamedTuple):
    part: int
    first_line: int
    lines: int


@dataclass(frozen=True)
class Panels:
    """Of a matrix whose rows are those of one or more projections, its parts."""

    form: Format
    parts: tuple[int, ...]  # The rows of each.
    groups: int

    @property
    def line_rows(self) -> int:
        return LINE // self.form.dtype.itemsize * (2 if self.form.levels else 1)

    @property
    def line_items(self) -> int:
        return LINE // self.form.dtype.itemsize

    @property
    def width(self) -> int:
        return self.groups * GROUP

    @property
    def scale_rows(self) -> int:
        return self.form.scale_rows(self.groups)

    @property
    def starts(self) -> list[int]:
        """The first row of each part, which is padded to whole lines, and then the end of the last."""
        return list(accumulate((round_up(each, self.line_rows) for each in self.parts), initial=0))

    @property
    def rows(self) -> int:
        return self.starts[-1]

    @property
    def items(self) -> int:
        """Of the weight tensor."""
        return self.rows // self.line_rows * self.width * self.line_items

    @property
    def panels(self) -> list[Panel]:
        panels = []
        for part, (start, end) in enumerate(pairwise(each // self.line_rows for each in self.starts)):
            count = -(-(end - start) // _MOST_LINES[self.form.bits])
            cuts = [start + (end - start) * number // count for number in range(count + 1)]
            for number in range(1, count):
                cuts[number] += (cuts[number] - cuts[number - 1]) % _ALIASING == 0
            panels += [Panel(part, first, last - first) for first, last in pairwise(cuts)]
        return panels

    @property
    def stretches(self) -> int:
        """How many runs of groups are summed apart, so that a matrix of few panels still has work for several cores."""
        count = 1
        while count * len(self.panels) < _ENOUGH_SHARES and self.groups >= 2 * count * _FEWEST_GROUPS:
            count *= 2
        return count

    def pack(self, codes: Sequence[Tensor], scales: Sequence[Tensor] | None) -> Iterator[tuple[Tensor, Tensor | None]]:
        """From each part's codes (or floats) `[rows, inputs]` and scales `[rows, groups]`, a panel at a time."""
        for panel in self.panels:
            weight = self._columns(codes[panel.part], panel)
            if self.form.levels:
                halves = weight.view(-1, 2, LINE)
                weight = halves[:, 0] | halves[:, 1] << 4
            yield self._reordered(weight).flatten(), self._columns(scales[panel.part], panel) if scales else None

    def matrices(self, weight: Tensor, scales: Tensor | None) -> Iterator[tuple[int, Tensor]]:
        """Each panel's part, and the f32 matrix `[inputs, rows]` that it stands for."""
        for part, first, lines in self.panels:
            size = self.width * self.line_items
            codes = self._reordered(weight[first * size : (first + lines) * size])
            if self.form.levels:
                codes = torch.cat([codes & 15, codes >> 4], 1)
            values = values_of(codes, self.form).view(self.groups, GROUP, -1)
            if scales is not None:
                size = self.scale_rows * self.line_rows
                numbers = scales[first * size : (first + lines) * size].view(self.groups, 1, self.form.numbers, -1)
                values = scaled(values, numbers.movedim(2, 3), self.form)
            yield part, values.flatten(0, 1)

    def _columns(self, matrix: Tensor, panel: Panel) -> Tensor:
        start, count = panel.first_line * self.line_rows - self.starts[panel.part], panel.lines * self.line_rows
        rows = matrix[start : start + count]
        return torch.nn.functional.pad(rows, (0, 0, 0, count - len(rows))).T.contiguous()

    def _reordered(self, lines: Tensor) -> Tensor:
        """To the stored order of a line's bytes, or back from it."""
        if not self.form.quantized:
            return lines
        words = lines.reshape(-1, LINE).view(torch.int32).view(-1, 4, 4)
        return words.transpose(1, 2).reshape(-1, 16).view(self.form.dtype)
