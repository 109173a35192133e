"""Admission's one rule, which batch schedulers call backfilling.

Take the waiters in one order. Give each its cheapest offer. If even that is late, the waiter goes
back in line, behind those that are on time. If it can start, it is placed. If not, it holds what it
needs on that rank: blocks, a sequence slot, an adapter slot, prefill time. A later waiter's
offers count the holds as taken, so it starts only where it delays none of them. An answer that is
to be spoken needs a seat on a speaker first, and holds that in the same way.

Every few milliseconds the holds are dropped and made again, from the latest reports.
"""

import math
from collections import defaultdict

from scheduler.admission.fleet.forecast import Charge
from scheduler.admission.fleet.ledger import Rank
from scheduler.admission.fleet.pools import Fleet
from scheduler.admission.fleet.speakers import Speaker
from scheduler.admission.grants import Granter
from scheduler.admission.placement import search
from scheduler.admission.placement.offers import Offer
from scheduler.admission.queue import refusals
from scheduler.admission.queue.order import Turn
from scheduler.admission.queue.shares import Lane, Waiter
from scheduler.admission.queue.waiting import Waiting
from scheduler.messages import NO_SESSION, Placement, Refusal, SessionHint, SpeechTicket, Voicing

Decision = Placement | Refusal | Voicing


class Backfill:
    """Holds the waiters that have had their turn since the last review, and could not start."""

    def __init__(self, fleet: Fleet, waiting: Waiting, granter: Granter) -> None:
        self._fleet = fleet
        self._waiting = waiting
        self._queue = waiting.queue
        self._granter = granter
        self._held: dict[Waiter, Turn] = {}
        self._review_ms = -math.inf
        self.turns = self.moved_turns = 0
        """The sessions' later turns, and those placed on another rank than the turn before."""

    def decide(self, now_ms: float) -> list[Decision]:
        """Every placement and refusal that can be made now."""
        if now_ms < self._review_ms:
            # Room may have come free for a held waiter, so only those before all of them go now.
            return self._take_turns(now_ms, before=min(self._held.values(), default=None))
        for waiter in self._held:
            if waiter in self._queue:
                self._waiting.line_up(waiter, now_ms)
        self._held.clear()
        refused = [*self._waiting.fill_seats(now_ms), *self._waiting.pass_time(now_ms)]
        self._fleet.speakers.are_full = False
        decisions = [*refused, *self._take_turns(now_ms)]
        tuning = self._fleet.tuning
        self._review_ms = now_ms + tuning.review_ms * max(len(self._held) / tuning.most_holds, 1)
        return decisions

    def _take_turns(self, now_ms: float, before: Turn | None = None) -> list[Decision]:
        queue, most_holds = self._queue, self._fleet.tuning.most_holds
        speakers = self._fleet.speakers
        seat_holds: dict[Speaker, list[SpeechTicket]] = {}
        decisions: list[Decision] = [*speakers.seat_the_moving(seat_holds, now_ms)]
        holds: defaultdict[Rank, list[Offer]] = defaultdict(list)
        lanes: list[Lane] = []
        # Past `most_holds`, only a waiter that needs something else than the held ones gets a turn.
        while waiter := queue.first(passing_over=lanes if len(lanes) >= most_holds else ()):
            ticket = waiter.ticket
            if before and queue.turn_of(waiter) > before:
                break
            if (pool := self._fleet.pool_for(ticket)) is None:
                self._waiting.line_up(waiter, now_ms)
                continue
            if ticket.prompt_tokens >= pool.most_kv_tokens:
                self._waiting.withdraw(waiter)
                decisions.append(refusals.too_large(ticket, pool.most_kv_tokens))
                continue

            speech, offer = ticket.speech, None
            seat = speech and speakers.offer(speech, seat_holds)
            if speech and not (seat and seat.is_free):
                speakers.are_full |= not ticket.best_effort
            else:
                others = max(len(queue.timely) - 1, 0)
                offer = search.cheapest(waiter, self._fleet, pool, holds, others, now_ms)
            if offer and offer.late and not (waiter.late or ticket.resumed):
                waiter.late = True
                queue.line_up(waiter)
            elif offer and offer.has_room and offer.has_time:
                if speech and seat:
                    decisions.append(speakers.take(speech, seat.speaker, now_ms))
                decisions.append(self._place(offer, now_ms))
            else:
                if offer:
                    holds[offer.rank].append(offer)
                if speech and seat:
                    seat_holds.setdefault(seat.speaker, []).append(speech)
                lanes.append(waiter.lane)
                self._held[waiter] = queue.turn_of(waiter)
                queue.set_aside(waiter)
        return decisions

    def _place(self, offer: Offer, now_ms: float) -> Placement:
        waiter, rank, ticket = offer.waiter, offer.rank, offer.waiter.ticket
        charge = Charge(
            ticket,
            now_ms + rank.lifetime_ms,
            waiter.due_ms,
            offer.work_ms,
            offer.new_tokens,
            offer.blocks,
        )
        self._fleet.charge(rank, charge, now_ms)
        self._queue.remove(waiter, served_tokens=offer.new_tokens)
        return Placement(
            ticket_id=ticket.id,
            gateway=ticket.gateway,
            replica_id=rank.replica_id,
            rank=rank.number,
            grant=self._granter.for_placement(self._fleet[rank.replica_id], now_ms),
            due_in_ms=waiter.due_ms - now_ms,
            charged_tokens=offer.new_tokens,
            margin_ms=waiter.margin_ms,
            gap_ms=rank.target_for(ticket.service_class),
            quota_left=self._waiting.quotas.left(ticket.quota, now_ms),
            hint=self._note_turn(waiter, rank, now_ms),
        )

    def _note_turn(self, waiter: Waiter, rank: Rank, now_ms: float) -> SessionHint:
        session, seats = waiter.session, self._waiting.working_set
        if session is None:
            return NO_SESSION
        if session.rank_id and session.placed_ms is None:
            self.turns += 1
            self.moved_turns += session.rank_id != rank.id
        session.rank_id, session.placed_ms = rank.id, now_ms
        seats.placed(waiter.ticket, session, waiter.due_ms < now_ms, now_ms)
        pause_ms = seats.pause_ms(session)
        return SessionHint(session.id, pause_ms, session.shared_tokens, session.system_tokens)
