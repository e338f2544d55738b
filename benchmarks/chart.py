"""Draw the comparisons that the benchmarks recorded with --record, each beside its target."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

MET, MISSED = "#2a7f62", "#c2571a"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("record", type=Path)
    parser.add_argument("picture", type=Path)
    given = parser.parse_args()
    bars = [json.loads(line) for line in given.record.read_text().splitlines()]

    figure = Figure(figsize=(8.5, 1.1 + 0.32 * len(bars)), layout="constrained")
    axes = figure.subplots()
    for place, bar in enumerate(bars):
        ratio, target = bar["ratio"], bar["target"]
        axes.barh(place, ratio - 1, 0.6, left=1, color=MET if ratio >= target else MISSED)
        axes.plot(target, place, "k|", markersize=16, markeredgewidth=2)
        end = max(ratio, target, 1)
        axes.annotate(
            f"{ratio:.3g}×", (end, place), (6, 0), textcoords="offset points", va="center"
        )
    axes.set_yticks(range(len(bars)), [f"{bar['work']} / {bar['peer']}" for bar in bars])
    axes.invert_yaxis()
    axes.set_xscale("log")
    ends = [bar[key] for bar in bars for key in ("ratio", "target")]
    ticks = (0.2, 0.5, 1, 2, 5, 10, 20, 50, 100)
    axes.set_xticks(ticks, [f"{tick}×" for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xlim(min(1, *ends) / 1.2, max(ends) * 1.8)
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set_xlabel("tokenloom's speed over the peer's. | is the target; orange misses it.")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(given.picture, dpi=110)


if __name__ == "__main__":
    main()
