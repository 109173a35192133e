"""A request with many streams is accepted whole, or refused before any of it has run."""

from scheduler.admission.queue import refusals
from scheduler.gateway.failover import Failover
from scheduler.gateway.groups import Worker
from scheduler.gateway.streams import EndInError, Siblings, StartRun, SubmitTicket
from scheduler.messages import Placement
from scheduler.tuning import TUNING
from tests.scheduler.support import ticket


def opened(streams, **fields):
    failover, siblings = Failover("run", 1000), Siblings()
    failover.admission_joined(0)
    for number in range(streams):
        failover.open(ticket(number, **fields), None, 0, siblings)
    return failover, siblings


def taken(failover, kind):
    return [decision for decision in failover.take_decisions() if isinstance(decision, kind)]


def test_the_first_stream_asks_alone_and_the_rest_follow_a_bounded_number_at_a_time():
    failover, _ = opened(1000)
    queue, started = taken(failover, SubmitTicket), 0
    assert [submit.ticket.accepted for submit in queue] == [False]
    while queue:
        failover.placed(Placement(queue.pop().ticket.id, "gateway", "worker", None, 0, 0), 0)
        more, started = taken(failover, SubmitTicket), started + 1
        assert all(submit.ticket.accepted for submit in more)
        queue += more
        assert len(queue) <= TUNING.queued_siblings
    assert started == 1000


def test_when_the_first_is_refused_so_are_all_even_those_opened_later():
    failover, siblings = opened(5)
    ((first,),) = taken(failover, SubmitTicket)
    failover.refused(refusals.waited_too_long(first, 60_000))
    failover.open(ticket("later"), None, 0, siblings)
    assert [type(decision) for decision in failover.take_decisions()] == [EndInError] * 6
    assert len(failover) == 0


def test_when_the_first_is_closed_the_next_asks_in_its_place():
    failover, _ = opened(2)
    failover.take_decisions()
    failover.close("0")
    failover.tick(0)
    assert len(taken(failover, SubmitTicket)) == 1


def test_a_best_effort_stream_outwaits_any_outage_and_is_never_placed_without_admission():
    failover, _ = opened(1, best_effort=True)
    failover.roster({"worker": Worker("default", 8192, 8192)})
    failover.worker_answered("worker")
    failover.admission_lost()
    failover.tick(1e9)
    assert (taken(failover, (StartRun, EndInError)), len(failover)) == ([], 1)
