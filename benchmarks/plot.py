"""Draws docs/performance.svg from the tables in docs/performance.md that compare an op with `torch.compile`."""

import re
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
SECTIONS = {"Pointwise and row operators": "1024 x 1024", "The gallery": "Forward plus backward"}


def ratios(section, time_column):
    """Each op's first ratio over `torch.compile` to the right of that column."""
    text = PAGE.read_text(encoding="utf-8").partition(f"## {section}\n")[2].partition("\n## ")[0]
    head, _, *rows = ([cell.strip() for cell in line.split("|")] for line in re.findall(r"^\|.*", text, re.MULTILINE))
    time = head.index(time_column)
    column = head.index("Over `torch.compile`", time)
    return {row[1]: float(row[column][:-1]) for row in rows if row[time] and re.fullmatch(r"[\d.]+x", row[column])}


def main():
    figure = Figure((10, 3.8), layout="constrained")
    for axes, (section, column) in zip(figure.subplots(1, len(SECTIONS)), SECTIONS.items(), strict=True):
        found = dict(sorted(ratios(section, column).items(), key=lambda item: item[1]))
        axes.bar_label(axes.barh(list(found), list(found.values())), fmt="%.1fx", padding=2)
        axes.axvline(1, color="black", linewidth=1)
        axes.set(title=section, xlabel="Forward plus backward, over torch.compile")
        axes.margins(x=0.2)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "opwright"}):
        figure.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
