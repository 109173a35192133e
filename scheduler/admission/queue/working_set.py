"""Bounds the sessions that the fleet serves at one time, so that those it serves stay cached.

Each long session needs a seat, and the seats' contexts fill at most a share of the caches. A seat
that is idle for long is given up. A session that is not cached waits in line if there is no room,
or if the seated are already late. The line moves fast enough that nobody waits over `seat_wait_ms`,
and when the seats overflow, the longest seated leaves after one more turn.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from scheduler.admission.fleet.pools import Fleet
from scheduler.admission.fleet.sessions import Session
from scheduler.messages import Ticket
from scheduler.tuning import Tuning


@dataclass(slots=True)
class _Seat:
    ticket: Ticket
    """Its latest turn."""
    tokens: int
    since_ms: float
    until_ms: float
    """When it is given up, unless another turn comes."""


@dataclass(slots=True)
class _Outside:
    """A session that was asked to leave, or has found no room."""

    seen_ms: float
    has_last_turn: bool = False
    waiting_since_ms: float = math.inf
    """It keeps this place in line when its request is refused, or sent again."""


class _Strain:
    """True while too many of the seated sessions' recent turns have started late."""

    def __init__(self, tuning: Tuning) -> None:
        self._tuning = tuning
        self._turns = self._late_turns = 0.0
        self._faded_ms = -math.inf

    def __bool__(self) -> bool:
        return self._late_turns > 1 + self._tuning.strained_share * self._turns

    def count(self, late: bool) -> None:
        self._turns += 1
        self._late_turns += late

    def fade(self, now_ms: float) -> None:
        left = 0.5 ** ((now_ms - self._faded_ms) / self._tuning.strain_half_life_ms)
        self._turns, self._late_turns, self._faded_ms = (
            left * self._turns,
            left * self._late_turns,
            now_ms,
        )


class InLine(NamedTuple):
    ticket: Ticket
    session: Session
    arrived_ms: float
    place_ms: float


class WorkingSet:
    """Holds the seats, and the turns that wait for one. Those turns are not in the queue."""

    def __init__(self, fleet: Fleet) -> None:
        self.tokens = 0
        """The seated sessions' own contexts."""
        self.line: dict[str, InLine] = {}
        self.line_tokens = 0
        self._fleet = fleet
        self._seats: dict[Session, _Seat] = {}
        self._outside: dict[Session, _Outside] = {}
        self._claims: dict[str, float] = {}
        """Each tenant's seated tokens, divided by its weight."""
        self._strain = _Strain(fleet.tuning)
        self._moved_ms = 0.0

    def __len__(self) -> int:
        return len(self._seats)

    @property
    def most_tokens(self) -> float:
        caches = sum([rank.cache_tokens for rank in self._fleet.serving()])
        tuning = self._fleet.tuning
        roomy_tokens = tuning.working_set_share * caches - self.line_tokens
        return max(roomy_tokens, tuning.crowded_set_share * caches)

    def pause_ms(self, session: Session) -> float:
        """How long after the turn that is being placed its next is likely to start."""
        return self._fleet.tuning.seat_wait_ms if session in self._outside else session.pause_ms

    def lets_in(self, ticket: Ticket, session: Session, now_ms: float) -> bool:
        """Whether a turn may join the queue now. If not, it should `wait`."""
        outside = self._outside.get(session)
        if outside and outside.has_last_turn:
            outside.has_last_turn, outside.seen_ms = False, now_ms
            return True
        if not self._needs_seat(ticket, session):
            self._unseat(session)
            self._outside.pop(session, None)
            return True
        if lets_in := (
            session in self._seats
            or (not self.line and self._has_room(session, self.most_tokens))
            or (not outside and self._is_cached(ticket, session))
            or self._outranks_a_seat(ticket, session)
            or self._has_waited_enough(session, now_ms)
        ):
            self._seat(ticket, session, now_ms)
        return lets_in

    def keep_place(self, session: Session, now_ms: float) -> float:
        """Since when a session has been waiting for a seat."""
        outside = self._outside.setdefault(session, _Outside(now_ms))
        outside.seen_ms, outside.waiting_since_ms = now_ms, min(outside.waiting_since_ms, now_ms)
        return outside.waiting_since_ms

    def wait(self, ticket: Ticket, session: Session, now_ms: float) -> None:
        if not self.line:
            self._moved_ms = now_ms
        place_ms = self.keep_place(session, now_ms)
        self.line[ticket.id] = InLine(ticket, session, now_ms - ticket.waited_ms, place_ms)
        self.line_tokens += ticket.prompt_tokens

    def withdraw(self, ticket_id: str) -> InLine | None:
        if turn := self.line.pop(ticket_id, None):
            self.line_tokens -= turn.ticket.prompt_tokens
        return turn

    def placed(self, ticket: Ticket, session: Session, late: bool, now_ms: float) -> None:
        """A seat's idle time begins when its turn starts."""
        if session in self._seats:
            self._strain.count(late)
            self._seat(ticket, session, now_ms)

    def review(self, now_ms: float) -> Iterator[InLine]:
        """Frees the idle seats, and yields the turns that get one."""
        tuning, most_tokens = self._fleet.tuning, self.most_tokens
        for session in [s for s, seat in self._seats.items() if seat.until_ms < now_ms]:
            self._unseat(session)
        for turn in self.line.values():
            self.keep_place(turn.session, now_ms)
        forgotten_ms = now_ms - tuning.seat_wait_ms
        self._outside = {s: o for s, o in self._outside.items() if o.seen_ms > forgotten_ms}

        seated = Counter[str]()
        for session, seat in self._seats.items():
            seated[session.rank_id] += seat.tokens
        for rank in self._fleet.ranks():
            rank.seated_tokens = seated[rank.id]

        self._strain.fade(now_ms)
        # Each rank computes one newcomer at a time, so that the strain shows before the next.
        idle = sum([not rank.backlog_tokens for rank in self._fleet.serving()])
        for turn in sorted(self.line.values(), key=lambda t: (t.ticket.priority, t.place_ms)):
            if (
                (idle > 0 and self._has_room(turn.session, most_tokens))
                or now_ms - self._moved_ms >= tuning.seat_wait_ms / len(self.line)
                or self._has_waited_enough(turn.session, now_ms)
                or turn.session in self._seats
                or not self._seats
            ):
                self._moved_ms, idle = now_ms, idle - 1
                self.withdraw(turn.ticket.id)
                self._seat(turn.ticket, turn.session, now_ms)
                yield turn
        while self.tokens > most_tokens and len(self._seats) > 1:
            session = max(self._seats, key=self._turn_to_leave)
            self._unseat(session)
            self._outside[session] = _Outside(now_ms, has_last_turn=True)

    def _seat(self, ticket: Ticket, session: Session, now_ms: float) -> None:
        before = self._unseat(session)
        self._outside.pop(session, None)
        tokens, until_ms = max(session.own_tokens, 1), now_ms + self._idle_limit_ms(ticket, session)
        self._seats[session] = _Seat(
            ticket, tokens, before.since_ms if before else now_ms, until_ms
        )
        self.tokens += tokens
        self._claims[ticket.tenant] = self._claims.get(ticket.tenant, 0.0) + tokens / ticket.weight

    def _unseat(self, session: Session) -> _Seat | None:
        if seat := self._seats.pop(session, None):
            self.tokens -= seat.tokens
            tenant = seat.ticket.tenant
            if (claim := self._claims.pop(tenant, 0.0) - seat.tokens / seat.ticket.weight) > 1e-4:
                self._claims[tenant] = claim
        return seat

    def _has_room(self, session: Session, most_tokens: float) -> bool:
        return not self._strain and self.tokens + session.own_tokens <= most_tokens

    def _has_waited_enough(self, session: Session, now_ms: float) -> bool:
        outside = self._outside.get(session)
        return bool(
            outside and now_ms - outside.waiting_since_ms >= self._fleet.tuning.seat_wait_ms
        )

    def _needs_seat(self, ticket: Ticket, session: Session) -> bool:
        """A short context is cheaper to compute again than to wait for."""
        pool = self._fleet.pools.get(ticket.model)
        if pool is None or not session.established or not pool.ranks[0].cache_tokens:
            return False
        work_ms = pool.fastest.chunk_ms(session.system_tokens, session.own_tokens)
        return work_ms > self._fleet.tuning.short_context_gaps * pool.usual_gap_ms

    def _idle_limit_ms(self, ticket: Ticket, session: Session) -> float:
        """Large caches keep a seat for minutes. Small ones, which soon turn over, for seconds."""
        if (pool := self._fleet.pools.get(ticket.model)) is None:
            return 0.0
        tuning, tokens = self._fleet.tuning, max(session.own_tokens, 1)
        token_ms = pool.fastest.chunk_ms(session.system_tokens, tokens) / tokens
        limit_ms = tuning.idle_seat_refills * token_ms * self.most_tokens / len(pool.ranks)
        return min(limit_ms, tuning.seat_wait_ms)

    def _is_cached(self, ticket: Ticket, session: Session) -> bool:
        new_tokens = ticket.prompt_tokens - self._fleet.caches.most_cached(ticket)
        return 2 * new_tokens < session.own_tokens

    def _outranks_a_seat(self, ticket: Ticket, session: Session) -> bool:
        """It is more urgent than a seated session, or its tenant has less than its share."""
        claim = self._claims.get(ticket.tenant, 0.0) + 2 * session.own_tokens / ticket.weight
        own = ticket.priority, claim
        return not self._seats or any(own < self._turn_to_leave(s)[:2] for s in self._seats)

    def _turn_to_leave(self, session: Session) -> tuple[int, float, float]:
        seat = self._seats[session]
        return seat.ticket.priority, self._claims.get(seat.ticket.tenant, 0.0), -seat.since_ms
