from scheduler.gateway.intake import Intake
from scheduler.tuning import TUNING


def intake_of(*arrivals):
    intake = Intake()
    for owner, at_ms in arrivals:
        intake.add(owner, f"{owner}{at_ms}", at_ms)
    return intake


def drained(intake, now_ms):
    taken = []
    while intake:
        taken.append(intake.take(now_ms))
    return taken


def test_a_short_burst_is_read_in_order_and_tenants_take_turns():
    intake = intake_of(("a", 0), ("a", 1), ("a", 2), ("b", 3), ("b", 4))
    assert drained(intake, 5) == [(name, True) for name in ("a0", "b3", "a1", "b4", "a2")]


def test_only_a_line_that_has_fallen_behind_goes_newest_first():
    intake = intake_of(("a", 0), ("a", 998), ("b", 998), ("b", 999))
    assert [name for name, _ in drained(intake, 1000)] == ["a998", "b998", "a0", "b999"]


def test_at_twice_what_it_can_read_half_are_read_at_once_and_the_rest_are_refused_in_the_end():
    intake, waits_ms, refused_ms = Intake(), [], []
    for now_ms in range(0, 200_000, 10):
        intake.add("a", now_ms, now_ms)
        intake.add("a", now_ms, now_ms)
        while not (turn := intake.take(now_ms))[1]:
            refused_ms.append(now_ms - turn[0])
        waits_ms.append(now_ms - turn[0])
    assert max(waits_ms) <= TUNING.intake_behind_ms
    assert len(refused_ms) > 13_000
    assert set(refused_ms) == {TUNING.intake_wait_ms + 10}
