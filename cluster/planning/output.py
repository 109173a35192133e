"""Shows the capacity planner's work: a progress bar, then a table or JSON, and a plot."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich.console import Console, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from cluster.planning.planner import Curve, Outcome, Plan, Show
from scheduler.simulation.scoring import Score

PLOT_FORMATS = ".png", ".svg", ".pdf"
# A fleet that seems to beat its steady-state limit by this much has only absorbed a burst.
TOO_SHORT_ABOVE_LIMIT = 1.25


@contextmanager
def progress() -> Iterator[Show]:
    """A live bar on a terminal, and elsewhere a line for each policy. Both go to stderr."""
    console = Console(stderr=True)
    current: tuple[str, float, Score] | None = None
    runs = 0

    def show(name: str, rate_rps: float, score: Score) -> None:
        nonlocal current, runs
        if not console.is_terminal and (current is None or current[0] != name):
            console.print(f"Simulating {name}")
        current, runs = (name, rate_rps, score), runs + 1

    def render() -> RenderableType:
        line = Table.grid(padding=(0, 1))
        if current:
            name, rate_rps, score = current
            bar = ProgressBar(len(score.jobs), len(score.jobs) - score.open, width=30)
            line.add_row(bar, f"run {runs}: {name} at {rate_rps:.3g} requests/s")
        return line

    if console.is_terminal:
        with Live(console=console, get_renderable=render, transient=True):
            yield show
    else:
        yield show


def print_json(plan: Plan, outcomes: Sequence[Outcome]) -> None:
    """The first policy's figures are also at the top level."""
    results = [_figures(outcome) for outcome in outcomes]
    about = {
        "kind": "simulated",
        "fleet": plan.fleet,
        "requests": len(plan.scenario.workload.requests),
        "limit_rps": plan.scenario.limit_rps,
        "notes": _notes(plan, outcomes),
    }
    print(json.dumps({**about, **results[0], "results": results}))


def print_table(plan: Plan, outcomes: Sequence[Outcome]) -> None:
    table = Table("policy", title=f"Simulated on {plan.fleet}")
    rate = "requests/s" if outcomes[0].capacity_rps is None else "capacity, requests/s"
    for heading in rate, "good", "good, longest tenth", "first token p50", "p99", "refused":
        table.add_column(heading, justify="right")
    for figures in map(_figures, outcomes):
        table.add_row(
            figures["policy"],
            f"{figures.get('capacity_rps', figures['rate_rps']):,.2f}",
            f"{figures['attainment']:.1%}",
            f"{figures['attainment_by_tenth'][-1]:.1%}",
            *("none" if ms is None else f"{ms:,.0f} ms" for ms in figures["ttft_ms"].values()),
            f"{figures['refused']:,}",
        )
    console = Console(highlight=False, markup=False)
    console.print(table)
    settings = [f"{o.name} ran as {o.policy}" for o in outcomes if o.name != "paceline"]
    for line in *settings, *_notes(plan, outcomes):
        console.print(line, soft_wrap=True)


def check_plot_path(path: Path) -> None:
    """Fails now, rather than after minutes of simulation."""
    if path.suffix.lower() not in PLOT_FORMATS:
        raise ValueError(f"--plot needs a name that ends in {', '.join(PLOT_FORMATS)}: {path}")
    if not path.parent.is_dir():
        raise ValueError(f"--plot cannot write to {path.parent}, which is not a folder.")


def draw(plan: Plan, curves: Mapping[str, Curve], path: Path) -> None:
    # It takes a second to import, and most runs draw nothing.
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.subplots()
    for name, points in curves.items():
        rates, shares = zip(*points, strict=True)
        axes.plot(rates, [100 * share for share in shares], marker="o", markersize=4, label=name)
    axes.axhline(100 * plan.scenario.good_share, color="grey", linestyle=":", linewidth=1)
    axes.set(xlabel="requests/s", ylabel="good requests (%)", title=f"Simulated on {plan.fleet}")
    axes.set(xlim=(0, None), ylim=(50, 101))
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=150)


def _figures(outcome: Outcome) -> dict[str, Any]:
    score = outcome.score
    waits_ms = sorted(j.first_token_ms - j.request.arrival_ms for j in score.jobs if j.generated)
    capacity = {} if outcome.capacity_rps is None else {"capacity_rps": outcome.capacity_rps}
    return {
        "policy": outcome.name,
        "settings": str(outcome.policy),
        **capacity,
        "rate_rps": outcome.rate_rps,
        "attainment": score.attainment,
        "attainment_by_tenth": score.attainment_by_tenth(),
        "ttft_ms": {
            f"p{percent}": waits_ms[len(waits_ms) * percent // 100] if waits_ms else None
            for percent in (50, 99)
        },
        "refused": score.refused,
        "preemptions": score.preemptions,
    }


def _notes(plan: Plan, outcomes: Sequence[Outcome]) -> list[str]:
    limit_rps = plan.scenario.limit_rps
    notes = [*plan.notes, f"The fleet's steady-state limit is {limit_rps:,.2f} requests/s."]
    for outcome in outcomes:
        if outcome.capacity_rps == 0:
            notes.append(
                f"{outcome.name} reached {plan.scenario.good_share:.0%} at no rate; "
                f"its other figures are at {outcome.rate_rps:.3g} requests/s."
            )
    if any((o.capacity_rps or 0) > TOO_SHORT_ABOVE_LIMIT * limit_rps for o in outcomes):
        notes.append("The trace is too short to load this fleet, so capacity is overstated.")
    return notes
