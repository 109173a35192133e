"""Shows the capacity planner's work: its progress, and then a table or JSON."""

import itertools
import json
import textwrap
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from cluster.planning.fleet import Fleet
from cluster.planning.planner import Outcome
from scheduler.simulation.judging.binding import Bound
from scheduler.simulation.judging.capacity import SUSTAINED_S

WIDTH = 80
# Where there is no terminal to show a live line, progress is printed this often.
PROGRESS_S = 10
REMEDIES: dict[Bound, str] = {
    "compute": "Compute binds. More or faster GPUs would help, or a quantized model.",
    "cache": "The KV cache binds. --kv-cache-dtype fp8 would help, or more GPUs in each replica.",
    "gap": "The gap target binds. A longer --gap-ms would help, or faster replicas.",
    "first_token": "The first-token target binds. A longer --ttft-ms would help, or more replicas.",
}

Show = Callable[[str], None]


@dataclass(frozen=True)
class PlanAnswer:
    """All that the planner has to say."""

    fleet: Fleet
    outcomes: Sequence[Outcome]
    sized: bool
    """Each outcome has a fleet of its own: the smallest that serves the rate."""
    bound_by: Bound | None
    """For the first outcome. None if it meets the targets at the rate that was asked."""
    notes: Sequence[str]

    @property
    def title(self) -> str:
        return title(self.fleet, None if self.sized else self.outcomes[0].fleet)


def title(fleet: Fleet, replicas: str | None) -> str:
    text = f"Simulated: {fleet.model}" + (f" on {replicas}" if replicas else "")
    gpus = {name: device.gpus or 1 for name, device in fleet.devices.items()}
    if len(set(gpus.values())) > 1:
        return text + "".join(f", {n} GPUs in each {name}" for name, n in gpus.items() if n > 1)
    most = max(gpus.values())
    return text + (f", {most} GPUs a replica" if most > 1 else "")


def about(fleet: Fleet, mean_gap: bool) -> dict[str, Any]:
    """The JSON fields that every kind of answer has."""
    profiles = {name: device.profile for name, device in fleet.devices.items()}
    return {
        "kind": "simulated",
        "model": fleet.model,
        "tensor_parallel_size": fleet.tensor_parallel_size,
        "step_times": {name: profile.source for name, profile in profiles.items()},
        "kv_tokens": {name: p.ranks * p.kv_tokens for name, p in profiles.items()},
        "host_cache_tokens": {name: p.ranks * p.host_tokens for name, p in profiles.items()},
        "max_model_len": {name: profile.max_model_len for name, profile in profiles.items()},
        "not_modelled": fleet.not_modelled,
        "gap_rule": "mean" if mean_gap else "each",
    }


def not_modelled(fleet: Fleet) -> list[str]:
    missed = fleet.not_modelled
    return [f"Not modelled, and may change the answer: {'; '.join(missed)}."] if missed else []


@contextmanager
def progress() -> Iterator[Show]:
    """Gives a function to call with each run's load, or with whatever else takes time."""
    console, steps, started_s = Console(stderr=True), itertools.count(1), time.monotonic()
    printed_s = started_s

    def show(what: str) -> None:
        nonlocal printed_s
        now_s = time.monotonic()
        status.update(line := f"Simulating: step {next(steps)}, {what} ({now_s - started_s:.0f} s)")
        if not console.is_terminal and now_s >= printed_s + PROGRESS_S:
            printed_s = now_s
            console.print(line, highlight=False)

    if not console.is_terminal:
        console.print("Simulating")
    with console.status("Simulating") as status:
        yield show


def print_json(answer: PlanAnswer) -> None:
    """The first result's fields are also at the top level."""
    results = [_figures(answer, outcome) for outcome in answer.outcomes]
    scenario = answer.outcomes[0].scenario
    whole = about(answer.fleet, scenario.mean_gap) | {
        "requests": len(scenario.workload.requests),
        "limit_rps": scenario.limit_rps,
        "bound_by": answer.bound_by,
        "notes": _notes(answer),
    }
    print(json.dumps({**whole, **results[0], "results": results}))


def print_table(answer: PlanAnswer) -> None:
    load = "capacity\nreq/s" if answer.outcomes[0].capacity_rps is not None else "req/s"
    rows = table(
        *("policy", "fewest\nreplicas" if answer.sized else load),
        *("good", "longest\n1% good", "TTFT ms\np50", "p99", "gap ms\np50", "p99", "refused"),
    )
    for outcome in answer.outcomes:
        summary = outcome.summary
        rate_rps = summary.rate_rps if outcome.capacity_rps is None else outcome.capacity_rps
        rows.add_row(
            outcome.name,
            outcome.fleet if answer.sized else f"{rate_rps:,.2f}",
            f"{summary.attainment:.1%}",
            f"{summary.attainment_longest:.1%}",
            *("none" if ms is None else f"{ms:,.0f}" for ms in (*summary.ttft_ms, *summary.gap_ms)),
            f"{summary.refused:,}",
        )
    peers = (o for o in answer.outcomes if o.name != "paceline")
    settings = [f"{o.name} ran as {o.policy}" for o in peers]
    print_page(answer.title, rows, [*_notes(answer), *settings])


def table(names: str, *figures: str) -> Table:
    made = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    made.add_column(names, no_wrap=True)
    for heading in figures:
        made.add_column(heading, justify="right", overflow="fold")
    return made


def print_page(heading: str, rows: Table, notes: Sequence[str]) -> None:
    _print_wrapped([heading])
    print()
    Console(width=WIDTH, highlight=False, markup=False, emoji=False).print(rows)
    print()
    _print_wrapped(notes)


def _print_wrapped(paragraphs: Sequence[str]) -> None:
    for text in paragraphs:
        print(textwrap.fill(text, WIDTH, subsequent_indent="  ", break_on_hyphens=False))


def _figures(answer: PlanAnswer, outcome: Outcome) -> dict[str, Any]:
    summary, replicas = outcome.summary, len(outcome.scenario.fleet)
    capacity = {} if outcome.capacity_rps is None else {"capacity_rps": outcome.capacity_rps}
    gpus = answer.fleet.gpus(outcome.scenario.fleet)
    return {
        "policy": outcome.name,
        "settings": str(outcome.policy),
        "fleet": outcome.fleet,
        "replicas": replicas,
        **({"gpus": gpus} if gpus else {}),
        **capacity,
        "rate_rps": summary.rate_rps,
        "attainment": summary.attainment,
        "attainment_longest": summary.attainment_longest,
        "attainment_by_tenth": summary.attainment_by_tenth,
        "attainment_by_class": summary.attainment_by_class,
        "ttft_ms": summary.ttft_ms._asdict(),
        "gap_ms": summary.gap_ms._asdict(),
        "gap_target_ms": outcome.scenario.gap_ms,
        "refused": summary.refused,
        "preemptions": summary.preemptions,
    }


def _notes(answer: PlanAnswer) -> list[str]:
    first = answer.outcomes[0]
    scenario, summary = first.scenario, first.summary
    notes = [REMEDIES[answer.bound_by]] if answer.bound_by else []
    notes += [*not_modelled(answer.fleet), *answer.notes]
    notes += [f"Step times of {n}: {d.profile.source}." for n, d in answer.fleet.devices.items()]
    gap = "mean gap" if scenario.mean_gap else "gap"
    for each in {outcome.fleet: outcome for outcome in answer.outcomes}.values():
        notes.append(
            f"The steady-state limit of {each.fleet} is {each.scenario.limit_rps:,.2f} requests/s, "
            f"at a {gap} target of {each.scenario.gap_ms:,.0f} ms."
        )
    if answer.sized:
        notes.append(f"Each fleet keeps up {summary.rate_rps:,.2f} requests/s.")
    if any(o.summary.requests > len(scenario.workload.requests) for o in answer.outcomes):
        notes.append(f"The trace was repeated, with fresh prefixes, to last {SUSTAINED_S} s.")
    elif (seconds := summary.requests / summary.rate_rps) < SUSTAINED_S:
        notes.append(
            f"This load lasts {seconds:,.1f} s, which may be a burst that cannot be kept up. "
            "Use --capacity or --size for a rate that can."
        )
    for outcome in answer.outcomes:
        if len(by_class := outcome.summary.attainment_by_class) > 1:
            shares = ", ".join(f"{name} {share:.1%}" for name, share in by_class.items())
            notes.append(f"Good by class under {outcome.name}: {shares}.")
        if outcome.capacity_rps == 0:
            notes.append(
                f"{outcome.name} met the targets at no rate; "
                f"its other figures are at {outcome.summary.rate_rps:.3g} requests/s."
            )
    return notes
