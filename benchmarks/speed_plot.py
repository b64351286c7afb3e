"""Draws Ingot's speed over each peer's."""

from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.shapes import SHAPES


class Row(NamedTuple):
    shape: str
    stage: str
    peer: str  # Its name, and then any setting after a comma.
    ours: list[float]  # Tokens per second, in each round.
    theirs: list[float]

    @property
    def engine(self) -> str:
        return self.peer.partition(",")[0]

    @property
    def ratios(self) -> list[float]:
        return [a / b for a, b in zip(self.ours, self.theirs, strict=True)]


def plot(rows: list[Row], path: Path) -> None:
    """A bar is the median against a peer's better setting, and its whisker the range of the rounds."""
    from matplotlib.figure import Figure

    stages, shapes = sorted({each.stage for each in rows}), [s for s in SHAPES if s in {each.shape for each in rows}]
    peers = sorted({each.engine for each in rows}, key=str.lower)
    figure = Figure(figsize=(2.3 * len(stages) + 0.6, 3.3), dpi=100, layout="constrained")
    for axes, stage in zip(figure.subplots(1, len(stages), sharey=True, squeeze=False)[0], stages, strict=True):
        for number, peer in enumerate(peers):
            for place, shape in enumerate(shapes):
                found = [each.ratios for each in rows if (*each[:2], each.engine) == (shape, stage, peer)]
                if ratios := min(found, key=median, default=None):
                    x, height = place + 0.4 * (number - (len(peers) - 1) / 2), median(ratios)
                    whisker = [[height - min(ratios)], [max(ratios) - height]]
                    label = peer if (stage, place) == (stages[0], 0) else None
                    axes.bar(x, height, 0.36, yerr=whisker, color=f"C{number}", capsize=2, label=label)
                    axes.text(x, 0.05, f"{height:.2f}", ha="center", va="bottom", rotation=90, color="white")
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set(title=stage[0].upper() + stage[1:], xticks=range(len(shapes)), xticklabels=map(str.upper, shapes))
    figure.axes[0].set_ylabel("Ingot's speed over the peer's")
    figure.legend(loc="outside lower center", ncols=len(peers), frameon=False)
    figure.savefig(path)
