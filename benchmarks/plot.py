"""Draws the docs' ratios to the best peer as docs/speed.svg: `python -m benchmarks.plot`."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

DOCS = Path(__file__).parents[1] / "docs"
LEVEL = 0.03
"""Peers move by this much between cards."""
COLOURS = {"Faster": "#2a7ab9", f"Within {LEVEL:.0%}": "#858f99", "Slower": "#d97e1e"}
PANELS = {
    "Indexer logits, over DeepGEMM": ("performance.md", "Logits"),
    "Select, over DeepGEMM and FlashInfer": ("performance.md", "Select"),
    "Attention, over FlashInfer": ("performance.md", "Attention"),
    "Latent attention, over FlashMLA": ("latent.md", "Speed"),
}
"""Each title's page and section. The last panel has a column to itself."""


class Workload(NamedTuple):
    name: str
    work: str
    ratio: float


def workloads(page: str, heading: str) -> Iterator[Workload]:
    """The rows of a section's tables that have a Work and a Ratio."""
    section = page.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    for table in re.findall(r"(?:^\|.*\n)+", section, re.MULTILINE):
        header, _, *rows = (
            [cell.strip(" *") for cell in line.split("|")[1:-1]] for line in table.splitlines()
        )
        if {"Work", "Ratio"} <= {*header}:
            work, ratio = header.index("Work"), header.index("Ratio")
            yield from (Workload(row[0], row[work], float(row[ratio])) for row in rows)


def colour(ratio: float) -> str:
    faster, level, slower = COLOURS.values()
    if round(abs(ratio - 1), 2) <= LEVEL:
        return level
    return faster if ratio < 1 else slower


def draw_panel(axes: Axes, title: str, rows: list[Workload]) -> None:
    for y, row in enumerate(rows):
        axes.barh(y, row.ratio, height=0.75, color=colour(row.ratio))
        axes.text(0.02, y, f"{row.ratio:.2f}", va="center_baseline", color="white", weight="bold")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(rows)), [f"{row.work}   {row.name}" for row in rows])
    axes.set(ylim=(len(rows) - 0.5, -0.5), xticks=[])
    axes.set_title(title, loc="right", weight="bold", size="medium", pad=8)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def draw(path: Path) -> None:
    panels = {
        title: [*workloads((DOCS / page).read_text(), heading)]
        for title, (page, heading) in PANELS.items()
    }
    *left, right = panels
    # Text stays text, and the same tables give the same file.
    with rc_context({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "speed"}):
        figure = Figure(figsize=(11, 7.5), layout="constrained")
        figure.suptitle("Our time over the best peer's, on an H100. Shorter is faster\n", size=13)
        grid = figure.subplot_mosaic(
            [[title, right] for title in left],
            height_ratios=[len(panels[title]) for title in left],
            sharex=True,
        )
        for title, rows in panels.items():
            draw_panel(grid[title], title, rows)
        keys = [Patch(color=shade, label=label) for label, shade in COLOURS.items()]
        keys.append(Line2D([], [], color="black", ls="", marker="|", ms=12, label="The peer"))
        figure.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)
        figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    draw(DOCS / "speed.svg")
