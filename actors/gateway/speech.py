"""Connects `scheduler.gateway.speech` to the world: thinkers' tokens in, speakers' audio out."""

import functools
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from actors.api.audio import Audio
from actors.api.caller import Caller
from actors.api.errors import ApiError
from actors.api.generations import Generation, SpeechInput
from actors.common.clock import now_ms
from actors.common.messages import (
    Abort,
    AskSeat,
    Began,
    Cancel,
    Heard,
    Leaving,
    Message,
    Speak,
    Spoken,
    Unspoken,
    Words,
)
from actors.gateway.outcomes import Outcomes
from actors.links.admission_link import AdmissionLink
from actors.links.link import Endpoint, Link
from scheduler.audio import FRAME_SAMPLES, MOST_FRAMES, SAMPLE_BYTES, duration_ms
from scheduler.gateway.speech import GiveUp, Silenced, Speech, Speeches
from scheduler.messages import SpeechTicket, Voicing

# For each frame: its samples, if the client takes none, and its codes.
ANSWER_BYTES = MOST_FRAMES * (FRAME_SAMPLES * SAMPLE_BYTES + 700)


@dataclass(slots=True)
class Answer:
    """What the gateway keeps for a spoken answer, beside what `Speeches` does."""

    generation_id: str
    caller: Caller
    audio: Audio
    input: SpeechInput
    arrived_ms: float
    heard: dict[int, Heard] = field(default_factory=dict)
    is_paid: bool = False


class SpeechStreams:
    """One model's spoken answers in a gateway, and a link to each speaker that has had one."""

    def __init__(
        self,
        endpoint: Endpoint,
        admission: AdmissionLink,
        outcomes: Outcomes,
        fail: Callable[[str, ApiError], None],
        failover_s: float,
    ) -> None:
        """`fail` ends a generation's thinker and its response, if they have not ended."""
        self._endpoint, self._admission = endpoint, admission
        self._outcomes, self._fail = outcomes, fail
        self.speeches = Speeches[Answer](uuid.uuid4().hex[:8], 1000 * failover_s)
        self.has_speakers = False
        self._links: dict[str, Link] = {}

    @property
    def lacks_speakers(self) -> bool:
        return not self.has_speakers and any(self.speeches)

    def owns(self, link: Link) -> bool:
        return self._links.get(link.peer) is link

    def open(self, generation: Generation, caller: Caller, model: str) -> Speech[Answer] | None:
        if (audio := caller.audio) is None or generation.speech is None:
            return None
        sizes = generation.prompt_tokens, audio.live, caller.best_effort
        answer = Answer(generation.id, caller, audio, generation.speech, now_ms())
        speech = self.speeches.open(SpeechTicket("", self._endpoint.address, model, *sizes), answer)
        audio.stop = functools.partial(self._stop, speech)
        return speech

    # From the thinker

    def heard(self, speech: Speech[Answer], heard: Heard) -> None:
        """A thinker that dies before its first token may have sent some already."""
        if speech.request.heard.setdefault(heard.start, heard) is heard:
            self._send(speech, replace(heard, id=speech.ticket.id))

    def words(self, speech: Speech[Answer], tokens: list[int], last: bool) -> None:
        if (words := self.speeches.add_words(speech, tokens, last)) is not None:
            self._send(speech, Words(speech.ticket.id, words, speech.has_all_words))

    # From admission

    def seated(self, voicing: Voicing) -> None:
        if (speech := self.speeches.voiced(voicing)) is None:
            return
        id, answer = speech.ticket.id, speech.request
        try:
            if answer.caller.memory and not answer.is_paid:
                answer.caller.memory.charge(ANSWER_BYTES + answer.input.held_bytes, "its audio")
        except ApiError as error:
            self._end_in_error(speech, error)
            return
        answer.is_paid = True
        if voicing.speaker_id not in self._links:
            self._links[voicing.speaker_id] = self._endpoint.connect(voicing.speaker_id)
        voice, live, (prompt, seed, _) = answer.audio.voice, answer.audio.live, answer.input
        self._send(speech, Speak(id, prompt, voice, seed, live, (*speech.codes,)))
        for heard in answer.heard.values():
            self._send(speech, replace(heard, id=id))
        if speech.words or speech.has_all_words:
            self._send(speech, Words(id, (*speech.words,), speech.has_all_words))

    # From speakers

    def receive(self, link: Link, message: Message) -> None:
        match message:
            case Began(id=id):
                self.speeches.began(id)
            case Spoken(id, codes):
                if speech := self.speeches.spoken(id, codes):
                    self._play(speech, message)
            case Unspoken(id, None):
                self._give_up(self.speeches.speaker_lost(link.peer, False, now_ms(), only=id))
            case Unspoken(id, str(fault)):
                if speech := self.speeches.get(id):
                    self._end_in_error(speech, ApiError(400, fault, param="messages"))
            case Leaving(crashed):
                self._give_up(self.speeches.speaker_lost(link.peer, crashed, now_ms()))
                self.tick()

    def lost(self, link: Link) -> None:
        if self.owns(link):
            del self._links[link.peer]
            self._give_up(self.speeches.speaker_lost(link.peer, True, now_ms()))

    def tick(self) -> None:
        self._give_up(self.speeches.overdue(now_ms()))
        for ticket in self.speeches.take_tickets():
            self._admission.send(AskSeat(ticket))

    def _play(self, speech: Speech[Answer], spoken: Spoken) -> None:
        audio, now = speech.request.audio, now_ms()
        if spoken.pcm:
            audio.frames += len(spoken.codes)
            audio.add(spoken.pcm)
        if spoken.pcm and audio.live:
            if audio.playback.first_ms is None:
                self._outcomes.first_audio.observe((now - speech.request.arrived_ms) / 1000)
            self._outcomes.underruns.inc(audio.playback.add(duration_ms(len(spoken.pcm)), now))
        if spoken.last:
            audio.is_whole, audio.is_cut = True, spoken.is_cut
            self.speeches.close(speech)
            self._admission.send(Cancel(speech.ticket.id))
            audio.end()

    def _send(self, speech: Speech[Answer], message: Message) -> None:
        if link := self._links.get(speech.speaker or ""):
            link.send(message)

    def _stop(self, speech: Speech[Answer]) -> None:
        speech.request.audio.stop = None  # The cycle would keep the request until a full scan.
        if self.speeches.close(speech):
            self._send(speech, Abort(speech.ticket.id))
            self._admission.send(Cancel(speech.ticket.id))

    def _give_up(self, given_up: list[GiveUp[Answer]]) -> None:
        for each in given_up:
            status = 500 if each.cause is Silenced.HARMFUL else 503
            self._end_in_error(each.speech, ApiError(status, each.cause.value))

    def _end_in_error(self, speech: Speech[Answer], error: ApiError) -> None:
        answer = speech.request
        answer.caller.error = answer.caller.error or error
        self._stop(speech)
        answer.audio.end()
        self._fail(answer.generation_id, error)
