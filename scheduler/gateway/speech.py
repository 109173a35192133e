"""Sees each spoken answer through to its end, on as many speakers as that takes.

An answer gets its first speaker with its thinker's placement. The gateway keeps the answer's tokens
and the codes of all the audio that has come, so another speaker can carry on at the next frame. If
it has no speaker for `failover_ms`, or several die under it with no audio between, it is given up.
"""

import enum
import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Generic, TypeVar

from scheduler.messages import SpeechTicket, Voicing

T = TypeVar("T")

MOST_DEATHS = 3


class Silenced(enum.Enum):
    NO_SPEAKER = "No speaker became available for this answer in time."
    HARMFUL = "Each speaker that took this answer died."


@dataclass(slots=True, eq=False)
class Speech(Generic[T]):
    ticket: SpeechTicket
    """That of its current try."""
    request: T
    words: list[int] = field(default_factory=list)
    has_all_words: bool = False
    codes: list[Sequence[int]] = field(default_factory=list)
    """For each frame that its client has been given."""
    speaker: str | None = None
    begun: bool = False
    deaths: int = 0
    asking_since_ms: float | None = None
    """Set while it asks for a speaker by itself, and not on its thinker's ticket."""


@dataclass(frozen=True, slots=True)
class GiveUp(Generic[T]):
    speech: Speech[T]
    cause: Silenced


class Speeches(Generic[T]):
    """Holds one gateway's unfinished speech. It relies on each link delivering in order."""

    def __init__(self, prefix: str, failover_ms: float) -> None:
        self.silent_tokens: Collection[int] = ()
        """These end what is spoken of an answer, as its end or a call of a tool does."""
        self._ids = (f"{prefix}-speech-{number}" for number in itertools.count())
        self._failover_ms = failover_ms
        self._tries: dict[str, Speech[T]] = {}
        self._unasked: dict[Speech[T], None] = {}

    def __iter__(self) -> Iterator[Speech[T]]:
        return iter(list(self._tries.values()))

    def get(self, id: str) -> Speech[T] | None:
        return self._tries.get(id)

    def open(self, ticket: SpeechTicket, request: T) -> Speech[T]:
        speech = Speech(replace(ticket, id=next(self._ids)), request)
        self._tries[speech.ticket.id] = speech
        return speech

    def close(self, speech: Speech[T]) -> bool:
        """Says whether it was still open."""
        self._unasked.pop(speech, None)
        return self._tries.pop(speech.ticket.id, None) is not None

    # From the thinker

    def thinker_started(self, speech: Speech[T], now_ms: float) -> None:
        """Without admission, a thinker starts with no seat for its answer."""
        if speech.speaker is None and speech.asking_since_ms is None:
            self._ask(speech, now_ms)

    def add_words(self, speech: Speech[T], tokens: Sequence[int], last: bool) -> list[int] | None:
        """Those of the tokens that are to be spoken, or None if there is nothing to tell."""
        if speech.has_all_words or not (tokens or last) or speech.ticket.id not in self._tries:
            return None
        words = list(itertools.takewhile(lambda token: token not in self.silent_tokens, tokens))
        speech.words += words
        speech.has_all_words = last or len(words) < len(tokens)
        return words

    # From admission

    def voiced(self, voicing: Voicing) -> Speech[T] | None:
        """The answer of which its new speaker is to be sent all that the gateway has."""
        speech = self._tries.get(voicing.speech_id)
        if speech is None or speech.speaker is not None:
            return None
        speech.speaker = voicing.speaker_id
        self._unasked.pop(speech, None)
        return speech

    def admission_joined(self) -> None:
        asking = (s for s in self if s.speaker is None and s.asking_since_ms is not None)
        self._unasked = dict.fromkeys(asking)

    # From speakers

    def began(self, id: str) -> None:
        if speech := self._tries.get(id):
            speech.begun = True

    def spoken(self, id: str, codes: Sequence[Sequence[int]]) -> Speech[T] | None:
        """The answer whose client gets this audio, or None if it is to be dropped."""
        if speech := self._tries.get(id):
            speech.codes += codes
            speech.deaths, speech.asking_since_ms = 0, None
        return speech

    def speaker_lost(
        self, speaker: str, crashed: bool, now_ms: float, only: str | None = None
    ) -> list[GiveUp[T]]:
        """With `only`, it has turned that one answer away. Close those that are given up."""
        given_up = []
        for speech in [s for s in self if s.speaker == speaker and only in (None, s.ticket.id)]:
            del self._tries[speech.ticket.id]
            speech.deaths += crashed and speech.begun
            speech.speaker, speech.begun = None, False
            speech.ticket = replace(speech.ticket, id=next(self._ids), lost=speaker)
            self._tries[speech.ticket.id] = speech
            self._ask(speech, now_ms)
            if speech.deaths >= MOST_DEATHS:
                given_up.append(GiveUp(speech, Silenced.HARMFUL))
        return given_up

    # From the clock, a few times a second

    def take_tickets(self) -> list[SpeechTicket]:
        """To send to admission."""
        unasked, self._unasked = self._unasked, {}
        return [speech.ticket for speech in unasked]

    def overdue(self, now_ms: float) -> list[GiveUp[T]]:
        return [
            GiveUp(speech, Silenced.NO_SPEAKER)
            for speech in self
            if speech.speaker is None
            and speech.asking_since_ms is not None
            and now_ms - speech.asking_since_ms > self._failover_ms
            and not speech.ticket.best_effort
        ]

    def _ask(self, speech: Speech[T], now_ms: float) -> None:
        if speech.ticket.id in self._tries:
            self._unasked[speech] = None
            if speech.asking_since_ms is None:
                speech.asking_since_ms = now_ms
