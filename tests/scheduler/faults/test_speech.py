import statistics

import pytest

from scheduler.admission.fleet import speakers
from scheduler.gateway.speech import Speeches
from scheduler.speaker.pacer import SpeechPacer
from tests.scheduler.faults.speech import World


def overloaded(seed, seconds=100):
    world = World(seed)
    return world, world.run(2 * world.capacity_per_s, seconds)


def underruns(listeners):
    return sum(listener.playback.underruns for listener in listeners)


@pytest.mark.parametrize("seed", range(3))
def test_at_twice_the_load_no_admitted_stream_runs_dry(seed):
    world, listeners = overloaded(seed)
    served = [listener for listener in listeners if listener.outcome == "whole"]
    assert underruns(served) == 0
    assert len(served) > 0.9 * 100 * world.capacity_per_s
    others = [listener for listener in listeners if listener.outcome != "whole"]
    assert {(listener.outcome, len(listener.codes)) for listener in others} == {("refused", 0)}


@pytest.mark.parametrize(
    ("owner", "name", "planted"),
    [
        (speakers.Speaker, "fullness", lambda self, *_: self.streams / 1000),
        (SpeechPacer, "_spare_ms", lambda *_: float("inf")),
    ],
    ids=["every answer is seated", "buffers are ignored"],
)
def test_that_check_can_fail(owner, name, planted, monkeypatch):
    monkeypatch.setattr(owner, name, planted)
    assert underruns(overloaded(0, seconds=20)[1]) > 0


def test_on_a_quiet_speaker_the_first_chunk_is_short_and_later_ones_grow():
    listeners = World(0).run(0.1, seconds=100)
    longer = [listener.chunks for listener in listeners if len(listener.codes) > 100]
    assert statistics.median(chunks[0] for chunks in longer) <= 6
    assert all(chunks[:-1] == sorted(chunks[:-1]) and chunks[-2] == 25 for chunks in longer)
    assert underruns(listeners) == 0


def faulty(seed):
    world = World(seed)
    faults = world.kill_speaker, world.kill_thinker, world.restart_admission, world.lose_a_listener
    listeners = world.run(0.4 * world.capacity_per_s, seconds=60, faults=faults * 3)
    return world, [listener for listener in listeners if listener.outcome != "left"]


@pytest.mark.parametrize("seed", range(6))
def test_no_frame_is_lost_or_repeated_whoever_dies_and_every_seat_comes_back(seed):
    world, listeners = faulty(seed)
    assert {listener.outcome for listener in listeners} == {"whole"}
    assert all(listener.codes == listener.expected for listener in listeners)
    assert [speaker.streams for speaker in world.admission.speakers.serving()] == [0, 0]
    assert not world.admission.speakers.moving


def test_that_check_sees_a_gateway_that_drops_a_saved_frame(monkeypatch):
    spoken = Speeches.spoken
    monkeypatch.setattr(Speeches, "spoken", lambda self, id, codes: spoken(self, id, codes[1:]))
    assert any(listener.codes != listener.expected for listener in faulty(0)[1])
