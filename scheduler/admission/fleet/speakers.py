"""Admission's account of the speakers: their last reports, plus the seats given out since."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from scheduler.messages import SpeakerReport, SpeechTicket, Voicing
from scheduler.tuning import Tuning


@dataclass(slots=True, eq=False)
class Speaker:
    id: str
    report: SpeakerReport
    charges: dict[str, tuple[SpeechTicket, float]] = field(default_factory=dict)
    """Each with the time at which it lapses, unless a report has confirmed it."""

    @property
    def streams(self) -> int:
        return len(self.report.streams) + len(self.charges)

    def holds(self, ticket: SpeechTicket) -> bool:
        """Whether it could take this ticket if it were empty."""
        return ticket.prompt_tokens + self.report.answer_tokens <= self.report.total_tokens

    def fullness(self, ticket: SpeechTicket, holds: Sequence[SpeechTicket]) -> float:
        """The share of its seats or its cache that it would use, with the ticket and the holds."""
        report, coming = self.report, [ticket, *holds, *(own for own, _ in self.charges.values())]
        tokens = sum([each.prompt_tokens + report.answer_tokens for each in coming])
        streams = len(report.streams) + len(coming)
        # Even a speaker that is slower than real time can make one answer that is not streamed.
        seats = report.seats if ticket.live else max(report.seats, 1)
        return max(
            streams / (seats or 0.5), 1 - (report.free_tokens - tokens) / report.total_tokens
        )


class Seat(NamedTuple):
    """A speaker's offer. One that its waiter cannot take up yet becomes a hold."""

    speaker: Speaker
    is_free: bool


SeatHolds = Mapping[Speaker, Sequence[SpeechTicket]]


class Speakers:
    def __init__(self, tuning: Tuning) -> None:
        self.by_id: dict[str, Speaker] = {}
        self.moving: dict[str, SpeechTicket] = {}
        """The answers that are under way and have no speaker. They go before any that is new."""
        self.are_full = False
        """At the last review, a waiter with a latency target found no seat."""
        self._serving_since_ms = math.inf
        self._tuning = tuning

    def serving(self) -> list[Speaker]:
        return [speaker for speaker in self.by_id.values() if not speaker.report.draining]

    @property
    def serving_since_ms(self) -> float:
        """When the last time with no speaker ended. Infinite while it lasts."""
        return self._serving_since_ms if self.serving() else math.inf

    def report(self, id: str, report: SpeakerReport, now_ms: float) -> None:
        if not self.serving():
            self._serving_since_ms = now_ms
        speaker = self.by_id.setdefault(id, Speaker(id, report))
        speaker.report = report
        for speech, (_, lapses_ms) in list(speaker.charges.items()):
            if lapses_ms < now_ms or speech in report.streams:
                del speaker.charges[speech]

    def cancel(self, speech: str) -> None:
        self.moving.pop(speech, None)
        for speaker in self.by_id.values():
            speaker.charges.pop(speech, None)

    def drop_gateway(self, gateway: str) -> None:
        self.moving = {id: own for id, own in self.moving.items() if own.gateway != gateway}

    def most_prompt_tokens(self, ticket: SpeechTicket) -> int | None:
        """None unless there are speakers for its model, and it is too long for each."""
        own = [speaker for speaker in self.serving() if speaker.report.model == ticket.model]
        if not own or any(speaker.holds(ticket) for speaker in own):
            return None
        return max([s.report.total_tokens - s.report.answer_tokens for s in own])

    def offer(self, ticket: SpeechTicket, holds: SeatHolds) -> Seat | None:
        """The emptiest speaker's. The one that the ticket has just lost comes last."""
        offers = [
            (speaker.id == ticket.lost, speaker.fullness(ticket, holds.get(speaker, ())), speaker)
            for speaker in self.serving()
            if speaker.report.model == ticket.model and speaker.holds(ticket)
        ]
        if not offers:
            return None
        _, fullness, speaker = min(offers, key=lambda each: each[:2])
        # A best-effort answer may keep its seat for long, since its thinker yields to all others.
        most = self._tuning.best_effort_seats if ticket.best_effort and speaker.streams else 1
        return Seat(speaker, fullness <= most)

    def take(self, ticket: SpeechTicket, speaker: Speaker, now_ms: float) -> Voicing:
        self.cancel(ticket.id)
        speaker.charges[ticket.id] = ticket, now_ms + self._tuning.max_lifetime_ms
        return Voicing(ticket.id, ticket.gateway, speaker.id)

    def seat_the_moving(
        self, holds: dict[Speaker, list[SpeechTicket]], now_ms: float
    ) -> Iterator[Voicing]:
        """Those that find no seat are added to `holds`."""
        for ticket in list(self.moving.values()):
            if (seat := self.offer(ticket, holds)) and seat.is_free:
                yield self.take(ticket, seat.speaker, now_ms)
            elif seat:
                holds.setdefault(seat.speaker, []).append(ticket)

    def wanted(self, queued: int) -> dict[str, float]:
        """Each serving speaker's share of the number of speakers that the load needs."""
        serving, wanted = self.serving(), {}
        for speaker in serving:
            report, streams = (
                speaker.report,
                speaker.streams + (queued + len(self.moving)) / len(serving),
            )
            use = max(streams / max(report.seats, 1), 1 - report.free_tokens / report.total_tokens)
            wanted[speaker.id] = use / self._tuning.target_use
        return wanted
