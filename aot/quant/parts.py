"""A matrix whose runs of rows differ in format, as Q, K and V may. Each run is a part.

A part is packed as `formats.py` describes. With several, the weight and the scales are flat, and hold one part's after
another's.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

import torch
from torch import Tensor

from aot.quant.formats import FORMATS, Format
from runtime.format.layout import BLOCK_ROWS


class Part(NamedTuple):
    fmt: Format
    start: int  # Its first row block,
    end: int  # and the one after its last.

    def shapes(self, groups: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Return the shapes of its weight and of its scales."""
        row_blocks = self.end - self.start
        return (row_blocks, groups, *self.fmt.block_shape), (row_blocks, self.fmt.scale_rows(groups), BLOCK_ROWS)


Parts = tuple[Part, ...]


def into_parts(formats: Sequence[Format], row_blocks: Sequence[int]) -> Parts:
    """Return the parts of projections of these formats and sizes. Neighbours of one format are one part."""
    runs = [list(run) for _, run in groupby(zip(formats, accumulate(row_blocks), strict=True), lambda each: each[0])]
    starts = [0, *(run[-1][1] for run in runs)]
    return tuple(Part(run[0][0], start, run[-1][1]) for run, start in zip(runs, starts, strict=False))


def spell(parts: Parts) -> str:
    """Return the parts as an op's argument, such as `int4:48 int6:12`."""
    return " ".join(f"{each.fmt.name}:{each.end - each.start}" for each in parts)


def parse(text: str) -> Parts:
    """Undo `spell`."""
    names, counts = zip(*(each.split(":") for each in text.split()), strict=True)
    return into_parts([FORMATS[name] for name in names], [*map(int, counts)])


def offsets(parts: Parts, groups: int) -> list[tuple[int, int]]:
    """Return where each part starts in the flat weight and in the flat scales, and then where the last ends."""
    sizes = zip(*([*map(math.prod, each.shapes(groups))] for each in parts), strict=True)
    weights, scales = (accumulate(each, initial=0) for each in sizes)
    return list(zip(weights, scales, strict=True))


def join_parts(packed: Sequence[tuple[Tensor, Tensor | None]]) -> tuple[Tensor, Tensor | None]:
    """Return the flat weight and scales of runs of row blocks."""
    weight = torch.cat([each.flatten().view(torch.uint8) for each, _ in packed])
    scales = [each.flatten() for _, each in packed if each is not None]
    return weight, torch.cat(scales) if scales else None


def views(
    weight: Tensor, scales: Tensor | None, parts: Parts, groups: int
) -> Iterator[tuple[Tensor, Tensor | None, Format]]:
    """Yield each part's weight, scales and format."""
    for part, (weight_start, scales_start) in zip(parts, offsets(parts, groups), strict=False):
        weight_shape, scales_shape = part.shapes(groups)
        own = leading(weight.flatten()[weight_start:].view(part.fmt.dtype), *weight_shape)
        yield own, None if scales is None else leading(scales.flatten()[scales_start:], *scales_shape), part.fmt


def leading(flat: Tensor, *shape: int) -> Tensor:
    return flat[: math.prod(shape)].view(shape)
