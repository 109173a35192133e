"""Tunes a split: how many replicas compute prompts, and the settings of each pool."""

from collections.abc import Iterator
from dataclasses import replace

from scheduler.simulation.cluster import Paceline
from scheduler.simulation.judging.capacity import Scenario
from scheduler.simulation.judging.limit import limit_rps
from scheduler.simulation.peers.grids import WINDOW
from scheduler.simulation.peers.routed import Routed
from scheduler.simulation.peers.search import Record
from scheduler.simulation.peers.split import Split
from scheduler.simulation.peers.stock import StockSettings
from scheduler.simulation.workload import Workload

# With no streams to protect, these trade a short prompt's wait against the device's throughput.
PREFILL_SETTINGS = (
    *((4096, 1024), (2048, 512), (8192, 2048), (1024, 256), (512, 128)),
    *((8192, 0), (4096, 0), (2048, 0), (1024, 0), (512, 0)),
)
ROUTERS = "lmetric", "token-load", "vllm"


def likely_splits(scenario: Scenario, paced: bool = False) -> list[Split]:
    """The division that the steady-state limits favour, and those on either side of it."""
    fleet = scenario.fleet
    if len(fleet) < 2:
        return []
    prompts = [request._replace(output_tokens=1) for request in scenario.workload.requests]
    prefill_rps = limit_rps(
        Workload(prompts, scenario.workload.span_tokens), fleet, scenario.gap_ms
    )
    even = min(max(round(len(fleet) * scenario.limit_rps / prefill_rps), 1), len(fleet) - 1)
    pools = _pool(scenario, ROUTERS[0], *PREFILL_SETTINGS[0]), _pool(scenario, ROUTERS[0], 8192, 0)
    first = Split(even, Paceline(), Paceline()) if paced else Split(even, *pools)
    return [first, *_other_divisions(scenario, first)]


def tune_split(scenario: Scenario, paced: bool = False) -> Record[Split]:
    """Changes one thing about the winner at a time, until no change beats the record."""
    record: Record[Split] = Record(scenario)
    if entrants := likely_splits(scenario, paced):
        record.enter(entrants)
    split = None
    while record.winner is not None and record.winner is not split:
        split = record.winner
        record.enter([*_other_divisions(scenario, split), *_other_settings(scenario, split)])
    return record


def _other_divisions(scenario: Scenario, split: Split) -> Iterator[Split]:
    size = len(scenario.fleet)
    for change in sorted({-1, 1, -(size // 8), size // 8} - {0}):
        if 0 < split.prefill_replicas + change < size:
            yield replace(split, prefill_replicas=split.prefill_replicas + change)
    if len(set(scenario.fleet)) > 1:
        yield replace(split, fastest_prefill=not split.fastest_prefill)


def _other_settings(scenario: Scenario, split: Split) -> Iterator[Split]:
    prefill, decode = split.prefill, split.decode
    if isinstance(prefill, Routed) and isinstance(decode, Routed):
        for settings in PREFILL_SETTINGS:
            yield replace(split, prefill=_pool(scenario, prefill.router, *settings))
        for router in ROUTERS:
            yield replace(split, prefill=replace(prefill, router=router))
            yield replace(split, decode=replace(decode, router=router))


def _pool(scenario: Scenario, router: str, budget: int, threshold: int) -> Routed:
    settings = StockSettings(budget, threshold, threshold > 0, WINDOW)
    stock = {profile.name: settings for profile in scenario.fleet}
    return Routed(router, stock, weighted=len(stock) > 1)
