"""The failover rules, one event at a time, on a clock that the test sets."""

import pytest

from scheduler.gateway.failover import Failover
from scheduler.gateway.groups import Worker
from scheduler.gateway.streams import (
    AbortRun,
    CancelTicket,
    ClearRun,
    EndInError,
    Failure,
    Loss,
    ReportCutOff,
    StartRun,
    State,
    SubmitTicket,
)
from scheduler.messages import Placement, Reason, Refusal
from scheduler.worker.quarantine import Quarantine
from tests.scheduler.support import admission_over, no_room, placed, report, ticket

FAILOVER_MS = 300_000


def serving(workers):
    return dict.fromkeys(workers, Worker("default", 8192, 8192))


def gateway(workers="abcd", streams=1):
    failover = Failover("run", FAILOVER_MS)
    failover.admission_joined(0)
    failover.roster(serving(workers))
    for worker in workers:
        failover.worker_answered(worker)
    for number in range(streams):
        failover.open(ticket(number), None, 0)
    failover.take_decisions()
    return failover


def decided(failover, kind):
    return [decision for decision in failover.take_decisions() if isinstance(decision, kind)]


def send_all(failover, worker, *, begun=True, tokens=()):
    for stream in failover:
        failover.placed(Placement(stream.run_id, "gateway", worker, None, 0, 0), 0)
        if begun:
            failover.began(stream.run_id)
        if tokens:
            failover.output(stream.run_id, tokens, False)
    return decided(failover, StartRun)


def test_admission_is_told_of_the_time_before_the_gateway_read_a_request():
    failover = gateway(streams=0)
    failover.open(ticket(1, waited_ms=300), None, 1000)
    failover.admission_joined(1200)
    assert [asked.waited_ms for (asked,) in decided(failover, SubmitTicket)] == [300, 500]


def test_a_moved_stream_asks_for_its_prompt_and_its_output_and_carries_on_from_there():
    failover = gateway()
    [first] = send_all(failover, "a", tokens=[7, 8])
    assert failover.worker_lost("a", Loss.SILENT, 5000) == 1
    [(asked,)] = decided(failover, SubmitTicket)
    assert (asked.prompt_tokens, asked.max_tokens, asked.resumed) == (1002, 98, True)
    [second] = send_all(failover, "b")
    assert (second.worker, second.delivered) == ("b", (7, 8))
    assert failover.output(first.run_id, [9], False) is None
    assert failover.output(second.run_id, [9], True).delivered == [7, 8, 9]
    assert len(failover) == 0


@pytest.mark.parametrize("begun", [False, True], ids=["never begun", "begun"])
@pytest.mark.parametrize("loss", [Loss.SILENT, Loss.CRASHED])
def test_when_two_of_three_workers_go_all_streams_queue_at_once_for_the_third(begun, loss):
    failover = gateway("abc", streams=200)
    send_all(failover, "a", tokens=[1])
    failover.worker_lost("a", loss, 10_000)
    send_all(failover, "b", begun=begun)
    failover.worker_lost("b", loss, 13_000)
    assert len(decided(failover, SubmitTicket)) == 200
    runs = send_all(failover, "c")
    assert [run.suspect for run in runs] == [begun and loss is Loss.CRASHED] * 200


@pytest.mark.parametrize(("begun", "loss"), [(False, Loss.CRASHED), (True, Loss.STOPPED)])
def test_a_worker_that_never_began_a_run_or_stopped_on_purpose_blames_nobody(begun, loss):
    failover = gateway("abcdefgh")
    for worker in "abcdefg":
        assert not send_all(failover, worker, begun=begun)[0].suspect
        failover.worker_lost(worker, loss, 0)
    assert [stream.state for stream in failover] == [State.QUEUED]


@pytest.mark.parametrize(("loss", "deaths"), [(Loss.CRASHED, 3), (Loss.SILENT, 4)])
def test_a_request_that_kills_each_worker_is_given_up_after_a_try_as_a_suspect(loss, deaths):
    failover, suspected = gateway("abcdef"), []
    for worker in "abcdef"[:deaths]:
        suspected += [run.suspect for run in send_all(failover, worker)]
        failover.worker_lost(worker, loss, 0)
    [(stream, cause)] = decided(failover, EndInError)
    assert (cause, stream.deaths, len(failover)) == (Failure.HARMFUL, deaths, 0)
    assert suspected == [False] * (deaths - 1) + [True]


def crashed_twice(workers):
    failover = gateway(workers)
    for worker in "ab":
        send_all(failover, worker)
        failover.worker_lost(worker, Loss.CRASHED, 0)
    return failover


def test_a_token_clears_a_suspect():
    failover = crashed_twice("abcd")
    [run] = send_all(failover, "c")
    failover.output(run.run_id, [1], False)
    assert failover.take_decisions() == [ClearRun("c", run.run_id)]
    failover.worker_lost("c", Loss.CRASHED, 0)
    assert not send_all(failover, "d")[0].suspect


@pytest.mark.parametrize("spare_comes", [True, False])
def test_a_request_that_only_ever_crashed_engines_does_not_get_the_last_replica_at_once(
    spare_comes,
):
    failover = crashed_twice("abc")
    failover.tick(100_000)
    assert not decided(failover, SubmitTicket)
    if spare_comes:
        failover.roster(serving("cd"))
        failover.worker_answered("d")
    failover.tick(100_100 if spare_comes else FAILOVER_MS / 2)
    assert len(decided(failover, SubmitTicket)) == 1


def test_a_worker_runs_one_suspect_at_a_time():
    quarantine = Quarantine()
    assert [quarantine.enter(name) for name in "abcd"] == [["a"], [], [], []]
    assert quarantine.leave(lambda name: name == "b") == []
    assert quarantine.leave(lambda name: name == "a") == ["c"]
    assert quarantine.leave(lambda name: True) == []
    assert quarantine.enter("e") == ["e"]


def test_admission_hears_of_an_unreachable_worker_before_the_retries_and_again_when_it_is_back():
    failover = gateway()
    send_all(failover, "a", begun=False)
    assert failover.worker_lost("a", Loss.SILENT, 0) == 0
    cut_off, submit = failover.take_decisions()
    assert (cut_off, type(submit)) == (ReportCutOff(["a"]), SubmitTicket)
    assert send_all(failover, "a") == []
    failover.admission_joined(0)
    assert decided(failover, ReportCutOff) == [(["a"],)]
    failover.worker_answered("a")
    assert decided(failover, ReportCutOff) == [([],)]


def test_admission_keeps_only_that_gateway_s_tickets_from_the_worker():
    admission = admission_over(a=report(), b=report(running=200, decodes=200))
    admission.cut_off("far", ["a"])
    admission.submit(ticket(1, gateway="far"), 0)
    admission.submit(ticket(2, gateway="near"), 0)
    assert placed(admission.decide(0)) == {"1": "b", "2": "a"}


def test_a_gateway_that_reaches_no_worker_holds_up_no_other_and_is_served_once_it_does():
    admission = admission_over(a=report(), b=no_room())
    admission.cut_off("far", ["a", "b"])
    for number in range(40):
        admission.submit(ticket(number, 10, gateway="far"), 0)
    admission.submit(ticket("near", gateway="near"), 0)
    assert placed(admission.decide(0)) == {"near": "a"}
    admission.cut_off("far", [])
    assert set(placed(admission.decide(1)).values()) == {"a"}


def test_a_refusal_ends_a_new_request_but_a_moved_stream_asks_again_until_its_time_is_up():
    def refuse():
        [stream] = failover
        failover.refused(refusal := Refusal(stream.run_id, "gateway", Reason.NO_REPLICA, "", 5))
        return refusal

    failover = gateway()
    refusal = refuse()
    assert [ended.cause for ended in decided(failover, EndInError)] == [refusal]

    failover = gateway()
    send_all(failover, "a", tokens=[1])
    failover.worker_lost("a", Loss.SILENT, 9000)
    failover.take_decisions()
    refuse()
    failover.tick(9000 + FAILOVER_MS)
    [(asked,)] = failover.take_decisions()
    failover.tick(9001 + FAILOVER_MS)
    cancel, ended = failover.take_decisions()
    assert (cancel, ended.cause) == (CancelTicket(asked.id), Failure.NO_WORKER)


def test_a_client_that_leaves_has_its_ticket_cancelled_or_its_run_aborted():
    failover = gateway(streams=2)
    queued, running = failover
    failover.placed(Placement(running.run_id, "gateway", "a", None, 0, 0), 0)
    failover.take_decisions()
    assert [failover.close(name) for name in "011"] == [queued, running, None]
    assert failover.take_decisions() == [CancelTicket(queued.run_id), AbortRun("a", running.run_id)]


def test_without_admission_each_worker_gets_two_prompts_at_a_time_most_urgent_first():
    failover = gateway("ab", streams=5)
    failover.open(ticket("urgent", priority=-1), None, 0)
    failover.admission_lost()
    failover.tick(0)
    runs = decided(failover, StartRun)
    assert [(r.stream.ticket.id, r.worker) for r in runs] == list(
        zip(["urgent", *"012"], "abab", strict=True)
    )
    failover.output(runs[1].run_id, [1], False)
    failover.tick(100)
    assert [run.worker for run in decided(failover, StartRun)] == ["b"]
    failover.admission_joined(200)
    assert len(decided(failover, SubmitTicket)) == 1


def test_with_neither_admission_nor_a_worker_a_request_is_given_up_in_time():
    failover = gateway("")
    failover.admission_lost()
    failover.tick(FAILOVER_MS + 1)
    assert [ended.cause for ended in decided(failover, EndInError)] == [Failure.NO_ADMISSION]
