"""Draws docs/decode-step.svg from the tables of docs/performance.md. Needs matplotlib.

python benchmarks/chart.py
"""

import re
from collections import defaultdict
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
COLOURS = {"mobius": "#1f6feb", "Builder, tuned": "#6e7781", "Builder, default": "#c4cad1"}


def steps():
    """For each model, the milliseconds of each package's step."""
    models = defaultdict(dict)
    for section in (DOCS / "performance.md").read_text().split("\n## ")[1:]:
        rows = [[cell.strip(" *") for cell in line.split("|")[1:-1]] for line in re.findall(r"(?m)^\|.*", section)]
        for label, *cells in rows:
            if found := re.fullmatch(r"Decode step, 1 request,( [^ ,]+)?,? ms", label):
                name = re.match(r"[^ ,]+", section)[0] + (found[1] or "")
                models[name] |= {x: float(cell) for x, cell in zip(rows[0][1:], cells, strict=True) if cell}
    return models


def main():
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "mobius", "font.size": 9}
    figure, axes = plt.subplots(figsize=(7, 4.5), layout="constrained")
    row, middles = 0, {}
    for name, step in steps().items():
        for place, (package, ms) in enumerate(sorted(step.items(), key=lambda item: item[1]), row):
            kind = next(kind for kind in COLOURS if package.startswith(kind))
            bars = axes.barh(place, ratio := step["Builder, tuned"] / ms, 0.9, color=COLOURS[kind])
            axes.bar_label(bars, [f"{ratio:.2f}  {package}"], padding=3)
        middles[name], row = row + (len(step) - 1) / 2, row + len(step) + 1
    axes.set_yticks(list(middles.values()), list(middles))
    axes.set(xlim=(0, 2.8), xlabel="Decode steps per second, relative to the builder's tuned f16 export")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "decode-step.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
