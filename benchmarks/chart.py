"""Draw the comparisons that the benchmarks recorded with --record."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("record", type=Path)
    parser.add_argument("picture", type=Path)
    given = parser.parse_args()
    bars = [json.loads(line) for line in given.record.read_text().splitlines()]

    figure = Figure(figsize=(8.5, 1.1 + 0.32 * len(bars)), layout="constrained")
    axes = figure.subplots()
    for place, bar in enumerate(bars):
        ratio = bar["ratio"]
        axes.barh(place, ratio - 1, 0.6, left=1, color="#2a7f62")
        end = max(ratio, 1)
        axes.annotate(
            f"{ratio:.3g}×", (end, place), (6, 0), textcoords="offset points", va="center"
        )
    axes.set_yticks(range(len(bars)), [f"{bar['work']} / {bar['peer']}" for bar in bars])
    axes.invert_yaxis()
    axes.set_xscale("log")
    ends = [bar["ratio"] for bar in bars]
    ticks = (0.2, 0.5, 1, 2, 5, 10, 20, 50, 100)
    axes.set_xticks(ticks, [f"{tick}×" for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xlim(min(1, *ends) / 1.2, max(ends) * 1.8)
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set_xlabel("tokenloom's speed over the peer's")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(given.picture, dpi=110)


if __name__ == "__main__":
    main()
