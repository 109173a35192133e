"""Turns of sessions: how they are recognised, when they are due, and where they go."""

from collections import Counter

import pytest

from cluster.planning.profiles import H100
from scheduler.admission.fleet import sessions
from scheduler.messages import PrefixChanges
from scheduler.targets import Targets
from tests.scheduler.support import SPAN, admission_over, keys_of, placed, report, turn

CONTEXT = keys_of("a", 100_000)
TOTAL_BLOCKS = H100.total_blocks


def placement(admission, ticket, now_ms=0):
    assert admission.submit(ticket, now_ms) is None
    (decision,) = admission.decide(now_ms)
    admission.cancel(ticket.id)
    return decision


def hints(*tickets):
    admission = admission_over(a=report())
    return [placement(admission, t, 100 * n).hint for n, t in enumerate(tickets)]


def test_a_prompt_that_extends_an_earlier_one_continues_its_session_even_with_a_new_ending():
    rewritten = CONTEXT[:39] + keys_of("b", 1000)
    first, second, other = hints(
        turn(1, CONTEXT[:40]), turn(2, rewritten), turn(3, keys_of("c", 999))
    )
    assert first.session == second.session != other.session
    assert (first.shared_tokens, second.shared_tokens) == (0, 39 * SPAN)


def test_sessions_that_share_only_a_system_prompt_stay_apart():
    system = keys_of("system", 10_000)
    one, two = (system + keys_of(name, 1000) for name in "ab")
    a, b, a2, b2 = hints(*(turn(n, k) for n, k in enumerate([one, two, [*one, 1], [*two, 2]])))
    assert a.session == a2.session != b.session == b2.session
    assert a2.system_tokens == b2.system_tokens == len(system) * SPAN


def test_prompts_of_one_length_from_one_template_are_no_session_but_a_retry_is():
    template = keys_of("template", 2000)
    first, retry, other = hints(*(turn(n, [*template, end]) for n, end in enumerate([1, 1, 2])))
    assert first.session == retry.session != other.session


def test_a_name_holds_a_session_together_through_a_compaction_and_not_with_an_aside():
    compacted, aside = CONTEXT[:10] + keys_of("summary", 2000), keys_of("title", 300)
    prompts = CONTEXT[:200], aside, compacted
    first, other, later = hints(*(turn(n, k, session=7) for n, k in enumerate(prompts)))
    assert first.session == later.session != other.session
    assert later.shared_tokens == 10 * SPAN


@pytest.mark.parametrize("name", [0, 7])
def test_one_tenant_never_continues_another_s_session(name):
    _, theirs = hints(*(turn(t, CONTEXT[: 40 + ord(t)], tenant=t, session=name) for t in "ab"))
    assert theirs.shared_tokens == 0


def test_a_session_that_pauses_for_long_is_expected_back_late():
    admission, pauses = admission_over(a=report()), {}
    for name, every_ms in ("quick", 2000), ("slow", 200_000):
        for n in range(5):
            ticket = turn(f"{name}{n}", keys_of(name, 1000 + 200 * n))
            now_ms = (name == "slow") * 10**4 + n * every_ms
            pauses[name] = placement(admission, ticket, now_ms).hint.pause_ms
    assert pauses["quick"] < 10_000 and pauses["slow"] > 100_000


def test_the_sessions_that_admission_remembers_are_bounded(monkeypatch):
    monkeypatch.setattr(sessions, "MOST_KEYS", 100)
    admission = admission_over(a=report())
    for n in range(50):
        placement(admission, turn(n, keys_of(n, 20 * SPAN)), 100 * n)
    known = admission._fleet.sessions
    assert len(known) == len(known._marked) == len(known._by_first_key) == 5


def test_a_cached_turn_is_due_as_soon_as_a_short_prompt_and_a_lost_one_later():
    def due_ms(cached):
        admission = admission_over(a=report(keys_added=cached))
        return placement(admission, turn(1, [*CONTEXT, 1], session=7)).due_in_ms

    assert due_ms(CONTEXT) < 1.5 * Targets().ttft_ms
    assert due_ms([]) > 20 * Targets().ttft_ms


def test_of_two_replicas_with_a_context_it_goes_to_the_one_that_need_not_load_it():
    tiers = {"keys_added": CONTEXT, "host_tokens": 10**6, "load_token_ms": 0.002}
    for on_device in "ab":
        reports = {name: report(**tiers) for name in "ab"}
        reports[on_device] = report(**tiers, on_device=PrefixChanges(CONTEXT))
        decision = placement(admission_over(**reports), turn(1, [*CONTEXT, 1]))
        assert (decision.replica_id, decision.charged_tokens) == (on_device, SPAN + 1)


@pytest.mark.parametrize(("in_use", "starts"), [(CONTEXT, True), ([], False)])
def test_an_idle_prefix_needs_free_blocks_and_one_in_use_does_not(in_use, starts):
    busy = {"running": 3, "decodes": 3, "free_blocks": 50_000 // 16}
    admission = admission_over(a=report(keys_added=CONTEXT, in_use=PrefixChanges(in_use), **busy))
    admission.submit(turn(1, [*CONTEXT, 1]), 0)
    assert bool(placed(admission.decide(0))) == starts


def full_home_beside_an_idle_replica(context):
    home = report(keys_added=context, running=4, decodes=4, free_blocks=100)
    admission = admission_over(home=home, idle=report(running=4, decodes=4))
    admission.submit(turn(1, [*context, 1], session=7), 0)
    return admission


def test_a_turn_waits_for_the_replica_with_its_context_even_once_it_is_late():
    admission = full_home_beside_an_idle_replica(CONTEXT)
    assert not [d for ms in range(0, 10_000, 100) for d in admission.decide(ms)]
    admission.report("home", report(sequence=2), 10_000)
    assert placed(admission.decide(10_100)) == {"1": "home"}


def test_it_moves_when_that_is_cheaper_than_waiting_and_is_counted():
    admission = full_home_beside_an_idle_replica(CONTEXT[:20])
    assert placed(admission.decide(0)) == {"1": "idle"}
    admission.remove_replica("idle")
    admission.report("home", report(sequence=2), 100)
    placement(admission, turn(2, [*CONTEXT[:20], 1, 2], session=7), 100)
    assert (admission.sessions().turns, admission.sessions().moved_turns) == (1, 1)


@pytest.mark.parametrize("name", [None, 1])
def test_a_burst_that_shares_only_a_system_prompt_does_not_wait_for_the_replica_that_has_it(name):
    system, busy = keys_of("system", 1000), {"running": 60, "decodes": 60}
    reports = {f"r{n}": report(**busy) for n in range(99)}
    admission = admission_over(has_it=report(keys_added=system, **busy), **reports)
    for n in range(200):
        session = name + n if name else 0
        admission.submit(turn(n, system + keys_of(n, 1000), session=session), 0)
    replicas = placed(admission.decide(0)).values()
    assert len(replicas) == 200 and max(Counter(replicas).values()) < 10
