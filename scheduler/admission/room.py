"""Lets models that scale to zero outnumber the GPUs.

While a replica has no place, the group that has been idle for longest gives up its own, if it may
sleep and has what is lacking. One group goes at a time.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

Resources = Mapping[str, float]

# A worker that reserves no cores asks for less than this, only so that Serve can place its gang.
TOKEN_AMOUNT = 0.01
# Unless the cluster is plainly too small, a replica gets this long to find a place by itself, as it
# does when a node or a pod is being started for it.
PATIENCE_MS = 60_000


class Deployed(NamedTuple):
    """A worker group as Serve has it."""

    needs: Resources
    """Of each worker."""
    workers: Sequence[str]
    """The names of those that are not stopping, placed or not."""
    has_unplaced: bool = False
    has_stopping: bool = False
    may_sleep: bool = False


def places(needs: Resources, nodes: Sequence[Resources]) -> float:
    """How many such workers the nodes have room for."""
    return sum(
        min((node.get(name, 0) // amount for name, amount in needs.items()), default=1e9)
        for node in nodes
    )


class GivingWay:
    """Holds since when each group has lacked a place, with nobody making room."""

    def __init__(self) -> None:
        self._lacking_since_ms: dict[str, float] = {}

    def choose(
        self,
        groups: Mapping[str, Deployed],
        nodes: Sequence[Resources],
        idle_since_ms: Mapping[str, float | None],
        now_ms: float,
    ) -> Collection[str]:
        """The workers that should go now. `idle_since_ms` has None for a replica that is in use."""
        before, self._lacking_since_ms = self._lacking_since_ms, {}
        sleepers = []
        for name, lacking in groups.items():
            rivals = [g for g in groups.values() if _has_some_of(g.needs, lacking.needs)]
            if not lacking.has_unplaced or any(rival.has_stopping for rival in rivals):
                continue
            since_ms = self._lacking_since_ms[name] = before.get(name, now_ms)
            if _is_too_small(nodes, lacking.needs, rivals) or now_ms - since_ms >= PATIENCE_MS:
                sleepers += [g for g in rivals if g.may_sleep and not g.has_unplaced]
        idle = []
        for group in sleepers:
            known_ms = [idle_since_ms[name] for name in group.workers if name in idle_since_ms]
            if known_ms and None not in known_ms:
                idle.append((max(ms or 0 for ms in known_ms), group.workers))
        return min(idle)[1] if idle else ()


def _scarce(needs: Resources) -> set[str]:
    names = {name for name, amount in needs.items() if amount >= TOKEN_AMOUNT}
    return {"GPU"} if "GPU" in names else names


def _has_some_of(held: Resources, needs: Resources) -> bool:
    kinds = {name for name in (*held, *needs) if name.startswith("accelerator_type:")}
    return len(kinds) < 2 and bool(_scarce(held) & _scarce(needs))


def _is_too_small(nodes: Sequence[Resources], needs: Resources, rivals: list[Deployed]) -> bool:
    able = [node for node in nodes if places(needs, [node])]
    return bool(able) and any(
        sum(rival.needs.get(name, 0) * len(rival.workers) for rival in rivals)
        > sum(node.get(name, 0) for node in able)
        for name in _scarce(needs)
    )
