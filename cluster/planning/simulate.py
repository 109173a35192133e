"""`paceline simulate`: the command's options. The work is in `cluster.planning.planner`."""

import math
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option


def _positive(value: float | None) -> float | None:
    if value is not None and not 0 < value < math.inf:
        raise typer.BadParameter("it must be a number above 0.")
    return value


def simulate(
    traces: Annotated[
        list[Path],
        Argument(
            metavar="TRACE...",
            help="A usage log, a load generator's report, or a table of times and token counts. "
            "Several are stretched to one span and merged.",
        ),
    ],
    fleet: Annotated[
        str,
        Option(help="Such as 8xh100, 4xh100,4xa100-40, or 2xFILE for an exported profile."),
    ] = "8xh100",
    policy: Annotated[
        list[str] | None,
        Option(
            help="paceline, lmetric, token-load, cache-aware, two-choices or best-peer. "
            "Repeat it to compare. Default: all but best-peer, which takes minutes."
        ),
    ] = None,
    rate: Annotated[
        float | None,
        Option(help="Requests a second. Default: the trace's own.", callback=_positive),
    ] = None,
    capacity: Annotated[
        bool, Option("--capacity", help="Find the highest rate with 99% of requests good.")
    ] = False,
    gap_ms: Annotated[
        float | None, Option(help="The gap target, as for serve.", callback=_positive)
    ] = None,
    ttft_ms: Annotated[
        float, Option(help="The first-token target, as for serve.", callback=_positive)
    ] = 500.0,
    first: Annotated[
        int | None, Option(help="Use only this many rows of each trace.", min=2)
    ] = None,
    time_unit: Annotated[
        Literal["s", "ms", "us", "ns"] | None, Option(help="The unit of a numeric time column.")
    ] = None,
    hash_block: Annotated[
        int | None,
        Option(help="Tokens in each of a trace's hash_ids. Default: from its rows.", min=1),
    ] = None,
    seed: Annotated[int, Option(help="For step-time noise and random routing.", min=0)] = 0,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    plot: Annotated[
        Path | None, Option(help="Draw attainment against rate to a .png, .svg or .pdf file.")
    ] = None,
) -> None:
    """Plan capacity: replay a trace on a simulated fleet, under Paceline and other routers."""
    # Imported here, so that `paceline --help` does not wait for numpy.
    from cluster.planning import output, planner
    from scheduler.targets import Targets

    try:
        if rate is not None and capacity:
            raise ValueError("Give --rate or --capacity, not both.")
        if plot is not None:
            output.check_plot_path(plot)
        names = planner.policy_names(policy)
        plan = planner.load(
            traces, fleet, Targets(gap_ms, ttft_ms), first, time_unit, hash_block, seed
        )
        with output.progress() as show:
            rate_rps = None if capacity else rate or plan.scenario.workload.rate_rps
            outcomes = [plan.outcome(name, rate_rps, show) for name in names]
            curves = plan.curves(outcomes, show) if plot is not None else {}
        if as_json:
            output.print_json(plan, outcomes)
        else:
            output.print_table(plan, outcomes)
        if plot is not None:
            output.draw(plan, curves, plot)
    except (ValueError, OSError) as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(1) from None
