"""A gateway's side of speech, with lists in place of its links."""

from types import SimpleNamespace

import pytest

from actors.api.audio import Audio
from actors.api.caller import Caller
from actors.api.generations import Generation, SpeechInput
from actors.api.memory import MemoryAccount, MemoryBudget
from actors.common.messages import Abort, AskSeat, Heard, Speak, Spoken, Unspoken, Words
from actors.gateway import speech as module
from actors.gateway.accounts import Accounts
from actors.gateway.outcomes import Outcomes
from scheduler.messages import Voicing

FRAME = bytes(3840)


class Gateway:
    def __init__(self, memory_bytes=1 << 30):
        self.sent, self.to_admission, self.failed, self.outcomes = {}, [], {}, Outcomes()
        endpoint = SimpleNamespace(address="gateway", connect=self._connect)
        admission = SimpleNamespace(send=self.to_admission.append)
        parts = endpoint, admission, self.outcomes, self.failed.__setitem__
        self.streams = module.SpeechStreams(*parts, 300)
        memory = MemoryAccount(MemoryBudget(memory_bytes))
        self.caller = Caller(audio=Audio("ethan", "pcm16", True), memory=memory, admitted=True)
        asked = Generation("job", b"", 3, 9, 0, 0, (), "job", speech=SpeechInput([1, 2, 3], 5, 0))
        self.speech = self.streams.open(asked, self.caller, "")

    def _connect(self, address):
        self.link = SimpleNamespace(peer=address, send=self.sent.setdefault(address, []).append)
        return self.link

    def seat(self, speaker):
        self.streams.seated(Voicing(self.speech.ticket.id, "gateway", speaker))
        return self.speech.ticket.id


def test_the_next_speaker_gets_the_codes_and_then_the_states_and_the_words():
    gateway = Gateway()
    first = gateway.seat("a")
    gateway.streams.heard(gateway.speech, Heard("run", 1, "float32", b"states", b""))
    gateway.streams.words(gateway.speech, [7, 8], last=False)
    gateway.streams.receive(gateway.link, Spoken(first, [[4]], FRAME, False))
    gateway.streams.receive(gateway.link, Unspoken(first))
    gateway.streams.receive(gateway.link, Spoken(first, [[5]], FRAME, False))
    gateway.streams.tick()
    assert gateway.to_admission == [AskSeat(gateway.speech.ticket)]
    id = gateway.seat("b")
    assert gateway.sent["b"] == [
        Speak(id, [1, 2, 3], "ethan", 5, True, ([4],)),
        Heard(id, 1, "float32", b"states", b""),
        Words(id, (7, 8), False),
    ]
    gateway.caller.audio.stop()
    assert gateway.sent["b"][-1] == Abort(id) and not any(gateway.streams.speeches)


@pytest.mark.parametrize(("second_ms", "underruns"), [(1079, 0), (1081, 1)])
def test_a_late_chunk_is_an_underrun_and_every_frame_is_billed(second_ms, underruns, monkeypatch):
    gateway, records, bills = Gateway(), [], []
    id = gateway.seat("a")
    for at_ms, last in (1000, False), (second_ms, True):
        monkeypatch.setattr(module, "now_ms", lambda at_ms=at_ms: at_ms)
        gateway.streams.receive(gateway.link, Spoken(id, [[4]], FRAME, last))
    registry = gateway.outcomes.registry
    assert registry.get_sample_value("paceline_audio_underruns_total") == underruns
    gateway.caller.bill.settle = lambda caller: bills.append(caller.bill.total)
    accounts = Accounts("model", [], registry, [lambda record, _: records.append(record)])
    accounts.close(gateway.caller, 900, 200, None, {})
    assert [(r.audio_tokens, r.first_audio_ms, r.underruns) for r in records] == [
        (2, 100, underruns)
    ]
    assert bills == [2]


def test_an_answer_that_the_gateway_could_not_hold_is_refused_before_its_speaker_hears_of_it():
    gateway = Gateway(memory_bytes=1 << 20)
    gateway.seat("a")
    assert "its audio" in gateway.failed["job"].message
    assert gateway.sent == {} and not any(gateway.streams.speeches)
