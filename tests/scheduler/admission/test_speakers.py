from dataclasses import replace

from scheduler.messages import Placement, Reason, SpeakerReport, SpeechTicket, Voicing
from tests.scheduler.support import admission_over, placed, report, ticket

IDLE = SpeakerReport(
    "", seats=2, streams=(), total_tokens=9000, free_tokens=9000, answer_tokens=1000
)


def fleet(**speakers):
    admission = admission_over(thinker=report())
    for name, changes in speakers.items():
        admission.speakers.report(name, replace(IDLE, **changes), 0)
    return admission


def spoken(name, tokens=100, live=True, **more):
    best_effort = more.get("best_effort", False)
    speech = SpeechTicket(f"speech-{name}", "gateway", "", tokens, live, best_effort)
    return ticket(name, tokens, speech=speech, **more)


def decided(admission, *tickets, now_ms=0):
    for each in tickets:
        assert admission.submit(each, now_ms) is None
    return admission.decide(now_ms)


def test_a_seat_comes_just_before_its_placement_and_seats_are_spread():
    decisions = decided(fleet(a={}, b={}), spoken(1), spoken(2))
    assert [type(decision) for decision in decisions] == [Voicing, Placement] * 2
    assert {decision.speaker_id for decision in decisions[::2]} == {"a", "b"}


def test_answers_that_wait_for_a_seat_hold_up_no_text_and_add_no_thinker():
    admission = fleet(a={})
    decisions = decided(
        admission, *(spoken(n, 3000) for n in range(200)), ticket("text", 100, priority=1)
    )
    assert list(placed(decisions)) == ["0", "1", "text"]
    assert admission.replicas_wanted(0)["thinker"] < 1 < admission.speakers_wanted()["a"]
    refusals = admission.decide(61_000)
    assert len(refusals) == 198 and all("No speaker" in refusal.message for refusal in refusals)


def test_an_answer_outwaits_a_speaker_s_start():
    admission = fleet()
    assert decided(admission, spoken(1)) == admission.decide(200_000) == []
    admission.speakers.report("a", IDLE, 201_000)
    assert list(placed(admission.decide(201_000))) == ["1"]


def test_a_long_prompt_holds_its_room_on_a_speaker_against_short_ones():
    admission = fleet(a={"streams": ["old"], "seats": 9, "free_tokens": 5000})
    assert decided(admission, spoken("long", 6000), spoken("short", priority=1)) == []
    admission.speakers.report("a", IDLE, 100)
    assert next(iter(placed(admission.decide(100)))) == "long"


def test_an_answer_that_lost_its_speaker_goes_first_and_elsewhere():
    admission = fleet(dead={}, other={"streams": ["old"]})
    admission.speakers.moving["moved"] = SpeechTicket("moved", "gateway", "", 100, lost="dead")
    assert decided(admission, spoken("new"))[0] == Voicing("moved", "gateway", "other")


def test_a_speaker_that_is_slower_than_real_time_takes_only_what_is_not_streamed():
    assert placed(decided(fleet(a={"seats": 0}), spoken("live"))) == {}
    assert list(placed(decided(fleet(a={"seats": 0}), spoken("whole", live=False)))) == ["whole"]


def test_best_effort_answers_leave_half_of_the_seats():
    batch = [spoken(n, best_effort=True) for n in range(4)]
    assert len(placed(decided(fleet(a={"seats": 4, "answer_tokens": 1}), *batch))) == 2


def test_a_prompt_that_no_speaker_holds_is_refused_for_good():
    refusal = fleet(a={}).submit(spoken("huge", 8001), 0)
    assert (refusal.reason, refusal.retry_after_s) == (Reason.TOO_LARGE, None)
    assert "a speaker holds 8,000" in refusal.message


def test_a_speaker_of_other_weights_or_one_that_drains_gets_nothing():
    assert decided(fleet(a={"model": "other"}, b={"draining": True}), spoken(1)) == []
