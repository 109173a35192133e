"""Admission's account of a replica: ranks that have one step clock and one grant."""

import math

from scheduler.admission.fleet.forecast import Others
from scheduler.admission.fleet.lag import usable_ms
from scheduler.admission.fleet.ledger import Clock, Rank
from scheduler.messages import Grant
from scheduler.targets import Targets


class Replica:
    """Holds the ranks that have reported, and the grant that they share."""

    def __init__(self, first: Rank) -> None:
        self.id = first.replica_id
        self.first = first
        """It stands for all of them in whatever they have in common, such as their speed."""
        self.ranks: dict[int, Rank] = {}
        self.granted: Grant | None = None
        self.renew_at_ms = -math.inf

    def changed(self, targets: Targets, jitter_ms: float) -> None:
        """Call it after any change to a rank, or to these two."""
        ranks = self.ranks.values()
        classes: set[str] = set()
        for rank in ranks if targets.classes else ():
            classes.update(rank.report.classes)
            classes.update([charge.ticket.service_class for charge in rank.charges.values()])
        target_ms = targets.tightest_gap(classes, self.first.report.step_time)
        gap_ms = usable_ms(target_ms, jitter_ms)
        clock = Clock(targets, jitter_ms, bool(classes), target_ms, gap_ms)
        if len(ranks) == 1:
            self.first.follow(clock)
            return
        requests = [rank.requests for rank in ranks]
        backlogs = {rank: tokens for rank in ranks if (tokens := rank.backlog_tokens)}
        most = max(requests), max([r.report.context_tokens + backlogs.get(r, 0) for r in ranks])
        for rank in ranks:
            rivals = [tokens for other, tokens in backlogs.items() if other is not rank]
            rank.follow(clock, Others(sum(requests) - rank.requests, *most, rivals))
