"""The weight layout of a Linear that skips inputs. It has the codes and scales of `formats.py`, stored input by input.

Each projection's rows are cut into panels. In a panel, an input's weights are consecutive 64-byte lines, so pruning
the input leaves whole lines unread. Panels follow one another in one flat tensor, as do their scales.

    bits      a panel's weight                rows in a line    its scales
    4         uint8 [inputs, lines, 64]       128               f16 [groups, rows]
    8         int8  [inputs, lines, 64]       64                f16 [groups, rows]
    f16, f32  float [inputs, rows]            32, 16            none

In a format with zeros, a group's zeros follow its scales. Other formats are converted to one of these.
Byte `16a + 4b + i` of a quantized line is row `16b + 4a + i`, and its high nibble in 4 bits is 64 rows on. Interleaving
four inputs' lines, which vector units do within each 16 bytes, then gives rows in order.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from aot.quant.formats import FORMATS, Format, apply_scales, code_values, common_format
from runtime.format.layout import GROUP, round_up

LINE = 64  # Bytes.
# Wide panels are skipped best, since a processor prefetches past each input's lines. Narrow ones feed more cores.
_MAX_LINES = {4: 12, 8: 24, 16: 48, 32: 48}  # By bits.
_ALIASING_LINES = 16  # With a stride of a multiple of this, all inputs would fall in the same few sets of a cache.
_ENOUGH_WORKGROUPS = 32
_MIN_GROUPS_PER_SPLIT = 8  # Each split's partial sums are written out and read again.


def panel_format(*formats: Format) -> Format:
    """Return the smallest format that has a panel layout and can represent all of `formats`, each of one span."""
    choices = [each for each in FORMATS.values() if each.bits in _MAX_LINES and each.groups_per_scale == 1]
    common = formats[0] if set(formats) == {formats[0]} and formats[0] in choices else common_format(formats, choices)
    assert common
    return common


class Panel(NamedTuple):
    part: int
    first_line: int
    lines: int


@dataclass(unsafe_hash=True)
class Panels:
    """The panel layout of a matrix that fuses one or more projections, its parts."""

    fmt: Format
    parts: tuple[int, ...]  # The rows of each.
    groups: int

    def __post_init__(self) -> None:
        self.line_items = LINE // self.fmt.dtype.itemsize
        self.line_rows = self.line_items * (2 if self.fmt.levels else 1)
        self.width = self.groups * GROUP
        self.scale_rows = self.fmt.scale_rows(self.groups)
        # The first row of each part, which is padded to whole lines, and then the end of the last.
        self.starts = list(accumulate((round_up(each, self.line_rows) for each in self.parts), initial=0))
        self.rows = self.starts[-1]
        self.items = self.rows // self.line_rows * self.width * self.line_items  # The weight tensor's length.
        self.panels = list(self._cut())
        splits = 1  # Split-K: ranges of groups are summed apart, so that a few panels still keep several cores busy.
        while splits * len(self.panels) < _ENOUGH_WORKGROUPS and self.groups >= 2 * splits * _MIN_GROUPS_PER_SPLIT:
            splits *= 2
        self.num_splits = splits

    def _cut(self) -> Iterator[Panel]:
        for part, (start, end) in enumerate(pairwise(each // self.line_rows for each in self.starts)):
            count = -(-(end - start) // _MAX_LINES[self.fmt.bits])
            cuts = [start + (end - start) * index // count for index in range(count + 1)]
            for index in range(1, count):
                cuts[index] += (cuts[index] - cuts[index - 1]) % _ALIASING_LINES == 0
            yield from (Panel(part, first, last - first) for first, last in pairwise(cuts))

    def pack(self, codes: Sequence[Tensor], scales: Sequence[Tensor] | None) -> Iterator[tuple[Tensor, Tensor | None]]:
        """Yield each panel's weight and scales, from each part's codes `[rows, inputs]` and scales `[rows, groups]`."""
        for panel in self.panels:
            weight = self._columns(codes[panel.part], panel)
            if self.fmt.levels:
                halves = weight.view(-1, 2, LINE)
                weight = halves[:, 0] | halves[:, 1] << 4
            yield self._reordered(weight).flatten(), self._columns(scales[panel.part], panel) if scales else None

    def matrices(self, weight: Tensor, scales: Tensor | None) -> Iterator[tuple[int, Tensor]]:
        """Yield each panel's part, and its dequantized f32 matrix `[inputs, rows]`."""
        for part, first, lines in self.panels:
            size = self.width * self.line_items
            codes = self._reordered(weight[first * size : (first + lines) * size])
            if self.fmt.levels:
                codes = torch.cat([codes & 15, codes >> 4], 1)
            values = code_values(codes, self.fmt).view(self.groups, GROUP, -1)
            if scales is not None:
                size = self.scale_rows * self.line_rows
                qparams = scales[first * size : (first + lines) * size].view(self.groups, 1, self.fmt.num_qparams, -1)
                values = apply_scales(values, qparams.movedim(2, 3), self.fmt)
            yield part, values.flatten(0, 1)

    def _columns(self, matrix: Tensor, panel: Panel) -> Tensor:
        count = panel.lines * self.line_rows
        rows = matrix[panel.first_line * self.line_rows - self.starts[panel.part] :][:count]
        return torch.nn.functional.pad(rows, (0, 0, 0, count - len(rows))).T.contiguous()

    def _reordered(self, lines: Tensor) -> Tensor:
        """Shuffle each line's bytes into their stored order. The shuffle is its own inverse."""
        if not self.fmt.quantized:
            return lines
        words = lines.reshape(-1, LINE).view(torch.int32).view(-1, 4, 4)
        return words.transpose(1, 2).reshape(-1, 16).view(self.fmt.dtype)
