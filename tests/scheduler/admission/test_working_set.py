"""One replica, whose caches have seats for three contexts of 100,000 tokens."""

from dataclasses import replace
from itertools import pairwise

import pytest

from scheduler.admission.queue.bounds import QueueLimits
from scheduler.messages import Deferral, Placement, Quota, Refusal
from scheduler.tuning import TUNING
from tests.scheduler.support import admission_over, keys_of, report, turn

TOKENS = 100_000
STEP_MS = 2000


class Fleet:
    """Each turn is answered at once, and no context is ever found cached."""

    def __init__(self, limits=None, seated="abc", **ticket):
        blocks = int(3.5 * TOKENS / TUNING.working_set_share / 16)
        self.idle = report(total_blocks=blocks, free_blocks=blocks)
        self.admission = admission_over(limits=limits, a=self.idle)
        self.now_ms, self.turns, self.open = 0, 0, {}
        self.placements, self.refusals = {}, []
        for name in seated:
            self.send(name, **ticket)
            self.wait(STEP_MS)

    def send(self, name, tokens=TOKENS, **more):
        self.turns += 1
        keys = keys_of(name, tokens)
        ticket = turn(self.turns, keys, **{"session": hash(name), "patient": True} | more)
        ticket = replace(ticket, prompt_tokens=ticket.prompt_tokens + self.turns % 100)
        answer = self.admission.submit(ticket, self.now_ms)
        if not isinstance(answer, Refusal):
            self.open[ticket.id] = name
        return answer

    def wait(self, ms, busy=""):
        """The `busy` sessions send their next turn as soon as their last is placed."""
        for _ in range(int(ms // STEP_MS)):
            for name in set(busy) - set(self.open.values()):
                self.send(name)
            self.now_ms += STEP_MS
            for decision in self.admission.decide(self.now_ms):
                name = self.open.pop(decision.ticket_id)
                if isinstance(decision, Placement):
                    self.placements.setdefault(name, []).append((self.now_ms, decision))
                    self.admission.cancel(decision.ticket_id)
                else:
                    self.refusals.append(decision)

    @property
    def view(self):
        return self.admission.sessions()


def test_a_session_with_no_room_waits_while_the_seated_go_on():
    fleet = Fleet()
    assert isinstance(fleet.send("d"), Deferral)
    fleet.wait(120_000, busy="abc")
    assert "d" not in fleet.placements and len(fleet.placements["a"]) > 10 and not fleet.refusals
    assert (fleet.view.working_set_sessions, fleet.view.waiting_sessions) == (3, 1)


@pytest.mark.parametrize(
    "ticket", [{"tokens": 3000}, {"session": 0}, {"resumed": True}, {"best_effort": True}]
)
def test_a_short_context_a_lone_prompt_a_moved_stream_and_batch_work_need_no_seat(ticket):
    fleet = Fleet()
    assert fleet.send("d", **ticket) is None
    fleet.wait(STEP_MS)
    assert "d" in fleet.placements


def test_an_idle_session_gives_its_seat_up():
    fleet = Fleet()
    fleet.send("d")
    fleet.wait(TUNING.seat_wait_ms / 2, busy="ab")
    assert "d" in fleet.placements


def test_sessions_take_turns_so_that_nobody_waits_ten_minutes():
    fleet = Fleet()
    fleet.wait(2_400_000, busy="abcdefgh")
    waits_ms = [
        later - earlier
        for name in "abcdefgh"
        for times_ms in [[0, *(ms for ms, _ in fleet.placements[name]), fleet.now_ms]]
        for earlier, later in pairwise(times_ms)
    ]
    assert 200_000 < max(waits_ms) < 600_000 and not fleet.refusals
    assert fleet.view.working_set_tokens <= fleet.view.working_set_limit_tokens


def test_the_longest_seated_leaves_and_its_host_cache_is_told_so():
    fleet = Fleet()
    fleet.send("d")
    fleet.wait(TUNING.seat_wait_ms + 20_000, busy="abc")
    last = {name: own[-1][1] for name, own in fleet.placements.items()}
    assert last["a"].hint.pause_ms > 10 * last["b"].hint.pause_ms
    assert last["d"].due_in_ms + last["d"].margin_ms < -TUNING.seat_wait_ms / 2


def test_a_request_that_cannot_be_kept_alive_is_refused_and_keeps_its_place():
    fleet = Fleet()
    while "d" not in fleet.placements and fleet.now_ms < 600_000:
        if "d" not in fleet.open.values():
            assert fleet.send("d", patient=False) is None
        fleet.wait(STEP_MS, busy="abc")
    assert "d" in fleet.placements and len(fleet.refusals) > 3
    assert all(refusal.retry_after_s for refusal in fleet.refusals)


def test_an_operator_s_own_longest_wait_holds_for_streams_too():
    fleet = Fleet(QueueLimits(wait_ms=10_000))
    fleet.send("d")
    fleet.wait(14_000, busy="abc")
    assert len(fleet.refusals) == 1


def test_a_full_line_refuses_newcomers_and_not_the_seated():
    fleet = Fleet(QueueLimits(queued_tokens=int(2.5 * TOKENS)))
    assert [type(fleet.send(name)) for name in "def"] == [Deferral, Deferral, Refusal]
    assert fleet.send("a") is None


@pytest.mark.parametrize("ticket", [{"tenant": "small"}, {"priority": -1}])
def test_another_tenant_or_a_higher_priority_gets_a_seat_at_once(ticket):
    fleet = Fleet()
    assert fleet.send("d", **ticket) is None
    fleet.wait(STEP_MS)
    assert "d" in fleet.placements and fleet.view.working_set_sessions == 3


def test_a_client_that_leaves_the_line_gets_its_quota_back():
    fleet, quota = Fleet(), Quota("key", 150_000)
    deferral = fleet.send("d", quota=quota, quota_tokens=TOKENS)
    fleet.admission.cancel(deferral.ticket_id)
    assert fleet.admission.quotas.left(quota, fleet.now_ms) == 150_000
    fleet.send("e")
    fleet.admission.drop_gateway("gateway")
    assert fleet.view.waiting_sessions == 0


def test_the_autoscaler_counts_the_seated_and_the_waiting():
    fleet = Fleet()
    for name in "defg":
        fleet.send(name)
    wanted = fleet.admission.replicas_wanted(fleet.now_ms)["a"]
    seats = 3.5 * TUNING.crowded_set_share / TUNING.working_set_share
    assert wanted == pytest.approx(7 / seats / TUNING.target_use, rel=0.02)
