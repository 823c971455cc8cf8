"""Draws docs/decode-step.svg from the tables of docs/performance.md. Needs matplotlib.

python benchmarks/chart.py
"""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parents[1] / "docs"
COLOURS = {"mobius": "#1f6feb", "Builder, tuned": "#6e7781", "Builder, default": "#c4cad1"}


def steps():
    """For each model, the milliseconds of each package's step."""
    for section in (DOCS / "performance.md").read_text().split("\n## ")[1:]:
        rows = [[cell.strip(" *") for cell in line.split("|")[1:-1]] for line in re.findall(r"(?m)^\|.*", section)]
        for label, *cells in rows:
            if found := re.fullmatch(r"Decode step, 1 request,( \S+)?,? ms", label):
                name = section.partition("\n")[0].replace(" in", f"{(found[1] or '').rstrip(',')} in")
                yield name, {package: float(cell) for package, cell in zip(rows[0][1:], cells, strict=True) if cell}


def main():
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "mobius", "font.size": 9}
    figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
    names, times = zip(*steps(), strict=True)
    for row, step in enumerate(times):
        for place, (package, ms) in enumerate(sorted(step.items(), key=lambda item: item[1])):
            kind = next(kind for kind in COLOURS if package.startswith(kind))
            bars = axes.barh(row + (place - 1) * 0.27, ratio := step["Builder, tuned"] / ms, 0.25, color=COLOURS[kind])
            axes.bar_label(bars, [f"{ratio:.2f}  {package}"], padding=3)
    axes.set_yticks(range(len(names)), names)
    axes.set(xlim=(0, 2.6), xlabel="Decode steps per second, relative to the builder's tuned f16 export")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "decode-step.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
