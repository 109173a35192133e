"""The capacity of one fleet for `chat` at a tight gap and `long` at a loose one."""

from dataclasses import replace

from benchmarks.harness import workloads
from benchmarks.harness.results import Case, Results
from cluster.planning.pool import SimulationPool
from scheduler.simulation.cluster import Paceline
from scheduler.simulation.judging.capacity import Scenario
from scheduler.simulation.peers.routed import Routed
from scheduler.simulation.peers.search import PeerSearch
from scheduler.simulation.workload import Workload
from scheduler.targets import ServiceClass, Targets

TARGETS = Targets(classes={"chat": ServiceClass(30, 500), "long": ServiceClass(150, 5000)})


def scenario() -> Scenario:
    return Scenario(_part("chat").blended(_part("long")), workloads.scenario("chat").fleet, TARGETS)


def run(pool: SimulationPool) -> Results:
    both = replace(scenario(), runner=pool.run)
    ours_rps, shared, splits = both.capacity_rps(Paceline()), _tuned(both), _splits(both)
    baseline_rps = max(search.capacity_rps for search in (shared, *splits.values()))
    notes = [
        f"two-paces: no policy could pass {both.limit_rps:.1f} requests/s.",
        f"  shared: {shared.capacity_rps:.1f}; {shared.winner}",
        *(f"  {n} for chat: {s.capacity_rps:.1f}; {s.winner}" for n, s in splits.items()),
    ]
    return Results(
        {"two-paces": Case(ours_rps, baseline_rps, "requests/s", "simulated", True)}, notes
    )


def _part(name: str) -> Workload:
    whole = workloads.traffic(name)
    return Workload([r._replace(service_class=name) for r in whole.requests], whole.span_tokens)


def _tuned(scenario: Scenario) -> PeerSearch:
    search = PeerSearch(scenario)
    search.tune(full=False)
    return search


def _splits(both: Scenario) -> dict[int, PeerSearch]:
    """The two splits nearest to the classes' shares of the work, by the replicas for `chat`.

    Each part is tuned alone first. The two are then tuned together, and judged as one workload.
    """
    total, names = len(both.fleet), list(TARGETS.classes)
    devices = {name: replace(both.fleet[0], name=name, only_class=name) for name in names}
    alone = {n: replace(both, workload=_part(n), fleet=[devices[n]] * (total // 2)) for n in names}
    winners, seconds = [], []
    for part in alone.values():
        search = _tuned(part)
        assert search.winner is not None
        winners.append(search.winner)
        seconds.append(len(part.workload.requests) / search.capacity_rps)
    stock = {name: settings for winner in winners for name, settings in winner.stock.items()}
    routers = list(dict.fromkeys(winner.router for winner in winners))

    searches, fewer = {}, int(total * seconds[0] / sum(seconds))
    for for_chat in fewer, fewer + 1:
        counts = for_chat, total - for_chat
        fleet = [devices[n] for n, count in zip(names, counts, strict=True) for _ in range(count)]
        span_s = max(s * (total // 2) / count for s, count in zip(seconds, counts, strict=True))
        searches[for_chat] = search = PeerSearch(replace(both, fleet=fleet))
        search.enter([Routed(r, stock) for r in routers], len(both.workload.requests) / span_s)
        search.climb(routers)
    return searches
