"""Draws the ratios of compare.py, whose rows come as JSON on stdin. usage: plot.py FILE"""

import json
import sys

import matplotlib
from matplotlib.figure import Figure

FASTER, SLOWER = "#2a7f62", "#c0504d"


def main() -> None:
    rows = json.load(sys.stdin)
    labels = [f"{row['place']}: {row['operation']}, {row['size']}" for row in rows]
    ratios = [max(row["ratios"]) for row in rows]
    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "rankwire", "font.size": 9})
    figure = Figure(figsize=(8, 1 + 0.2 * len(rows)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(labels, ratios, color=[FASTER if ratio <= 1 else SLOWER for ratio in ratios])
    axes.bar_label(bars, fmt="%.2f", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlim=(0, max(1, *ratios) * 1.1), ylim=(len(rows) - 0.4, -0.6))
    axes.set_xlabel("Rankwire's time over the fastest peer's, on the slower tokio runtime")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(sys.argv[1], metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
