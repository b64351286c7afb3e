"""Draws the README's table of speed and quality, so that the picture never has other figures than the text."""

import argparse
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# Each panel's title, its columns of the table, their labels and their colours.
_PANELS = [
    ("Speed over llama.cpp's Q4_K_M", (2, 3), ("Prefill", "Decode"), ("#fdba74", "#c2410c")),
    ("KL from the float model: less is better", (4, 5), ("Ingot", "Q4_K_M"), ("#c2410c", "#9ca3af")),
]


def table() -> list[list[str]]:
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    section = readme.partition("## Speed and quality")[2].partition("\n## ")[0]
    _, _, *rows = (line for line in section.splitlines() if line.startswith("|"))
    return [[cell.strip() for cell in row.split("|")[1:-1]] for row in rows]


def main() -> None:
    from matplotlib.figure import Figure

    parser = argparse.ArgumentParser(prog="python -m benchmarks.readme_plot", description=__doc__)
    parser.add_argument("--output", type=Path, default=ROOT / "docs/images/defaults.png")
    figure = Figure(figsize=(9, 3), dpi=100, layout="constrained")
    for axes, (title, columns, labels, colours) in zip(figure.subplots(1, 2), _PANELS, strict=True):
        rows = [row for row in table() if row[columns[0]]]
        for shift, column, label, colour in zip((-0.2, 0.2), columns, labels, colours, strict=True):
            lengths = [float(row[column].rstrip("\N{MULTIPLICATION SIGN}")) for row in rows]
            bars = axes.barh([at + shift for at in range(len(rows))], lengths, 0.38, label=label, color=colour)
            axes.bar_label(bars, [row[column] for row in rows], padding=2)
        axes.set(
            title=title, yticks=range(len(rows)), yticklabels=[row[0].replace(", ", ",\n") for row in rows], xticks=[]
        )
        axes.invert_yaxis()
        axes.margins(x=0.45)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        axes.legend(frameon=False, loc="upper right")
    figure.axes[0].axvline(1, color="black", linewidth=0.8)
    figure.savefig(parser.parse_args().output)


if __name__ == "__main__":
    main()
