"""Clears a replica for a prompt that fits nowhere.

Smaller requests would otherwise take each block as it comes free, and it would wait for ever.
"""

from scheduler.admission import placement
from scheduler.admission.fleet import Fleet, Pool
from scheduler.admission.ledger import Clearing, Replica
from scheduler.admission.prefix_index import Match
from scheduler.admission.queue import Waiter
from scheduler.messages import Ticket
from scheduler.tuning import TUNING


def is_closed(replica: Replica, ticket: Ticket) -> bool:
    """Whether the replica is being cleared for a prompt that this ticket must not get before."""
    clearing = replica.clearing
    if clearing is None or clearing.ticket is ticket or ticket.resumed:
        return False
    own_priority = clearing.ticket.priority
    return ticket.priority > own_priority or (clearing.firm and ticket.priority == own_priority)


class Clearings:
    """Holds the waiter that each such replica is being cleared for."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._replicas: dict[Waiter, Replica] = {}

    def any(self) -> bool:
        return bool(self._replicas)

    def firm(self) -> list[Waiter]:
        """The waiters for which a replica is closed."""
        return [waiter for waiter in self._replicas if self.is_firm(waiter)]

    def is_firm(self, waiter: Waiter) -> bool:
        replica = self._replicas.get(waiter)
        return bool(replica and replica.clearing and replica.clearing.firm)

    def begin(
        self, waiter: Waiter, pool: Pool, matches: list[Match], now_ms: float, *, firm: bool
    ) -> None:
        """Picks a replica for the waiter if it has none, and if one can be spared."""
        ticket = waiter.ticket
        if ticket.prompt_tokens < TUNING.clear_above_share * pool.least_kv_tokens:
            return
        replica = self._replicas.get(waiter)
        if replica not in pool.replicas:
            self.end(waiter)
            replica = self._nearest_to_room(waiter, pool, matches, now_ms)
            for outranked in [other for other, its in self._replicas.items() if its is replica]:
                self.end(outranked)
        if replica is not None:
            replica.clearing = Clearing(ticket, firm or self.is_firm(waiter))
            self._replicas[waiter] = replica

    def end(self, waiter: Waiter) -> None:
        if replica := self._replicas.pop(waiter, None):
            replica.clearing = None

    def _nearest_to_room(
        self, waiter: Waiter, pool: Pool, matches: list[Match], now_ms: float
    ) -> Replica | None:
        ticket = waiter.ticket
        free = [
            replica
            for replica in pool.replicas
            if replica.clearing is None or replica.clearing.ticket.priority > ticket.priority
        ]
        taken = len(pool.replicas) - len(free)
        if taken >= max(int(TUNING.most_cleared_share * len(pool.replicas)), 1):
            return None
        candidates = []
        for replica in free:
            if ticket.prompt_tokens < replica.kv_tokens:
                cached = self._fleet.cached_tokens(ticket, matches, replica.bit)
                if offer := placement.offer(waiter, replica, cached, now_ms, insist=True):
                    missing_blocks = offer.blocks - replica.forecast(now_ms).free_blocks
                    candidates.append((offer.late, missing_blocks, offer))
        return min(candidates)[-1].replica if candidates else None
