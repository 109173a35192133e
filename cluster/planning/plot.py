"""Draws each policy's share of good requests against the rate."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cluster.planning.planner import LEAST_PLOTTED, Outcome
from scheduler.simulation.judging.scoring import GOOD_SHARE, LONGEST_GOOD_SHARE
from scheduler.simulation.judging.summary import RunSummary

FORMATS = ".png", ".svg", ".pdf"
# One for each policy. They are hollow, so that lines which coincide can still be told apart.
MARKERS = "os^vx+"


def check_path(path: Path) -> None:
    """Fails now, rather than after minutes of simulation."""
    if path.suffix.lower() not in FORMATS:
        raise ValueError(f"--plot needs a name that ends in {', '.join(FORMATS)}: {path}")
    if not path.parent.is_dir():
        raise ValueError(f"--plot cannot write to {path.parent}, which is not a folder.")


def draw(
    title: str, outcomes: Sequence[Outcome], lines: Sequence[Sequence[RunSummary]], path: Path
) -> None:
    """All requests above, and the longest prompts below. A diamond marks each capacity."""
    # It takes a second to import, and most runs draw nothing.
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 6.5), layout="constrained")
    everyone, longest = figure.subplots(2, sharex=True, height_ratios=(3, 2))
    for outcome, points, marker in zip(outcomes, lines, MARKERS, strict=False):
        style: dict[str, Any] = {"marker": marker, "markersize": 6, "markerfacecolor": "none"}
        rates, capacity_rps = [point.rate_rps for point in points], outcome.capacity_rps
        label = outcome.name + (f": {capacity_rps:,.3g}/s" if capacity_rps else "")
        (line,) = everyone.plot(rates, [100 * p.attainment for p in points], label=label, **style)
        longest.plot(rates, [100 * p.attainment_longest for p in points], **style)
        if capacity_rps:
            at, color = outcome.summary, line.get_color()
            everyone.plot(capacity_rps, 100 * at.attainment, "D", color=color)
            longest.plot(capacity_rps, 100 * at.attainment_longest, "D", color=color)
    for axes, needed in (everyone, GOOD_SHARE), (longest, LONGEST_GOOD_SHARE):
        axes.axhline(100 * needed, color="grey", linestyle=":", label="needed for a capacity")
        limit_rps = outcomes[0].scenario.limit_rps
        axes.axvline(limit_rps, color="grey", linestyle="--", label="steady-state limit")
        axes.grid(alpha=0.3)
    everyone.set_title(title, parse_math=False, wrap=True)
    everyone.set(ylabel="good requests (%)", ylim=(100 * LEAST_PLOTTED, 102))
    everyone.legend(loc="lower left")
    longest.set(xlabel="requests/s", xlim=(0, None), ylim=(-4, 104))
    longest.set(ylabel="good among the\nlongest 1% of prompts (%)")
    figure.savefig(path, dpi=150)
