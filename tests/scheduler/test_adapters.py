from scheduler.messages import AdapterLoad
from scheduler.worker import best_effort
from scheduler.worker.adapters import AdapterCache
from scheduler.worker.best_effort import Work
from tests.scheduler.support import admission_over, exact_pacer, placed, report, ticket
from tests.scheduler.worker.test_pacer import NOBODY, ROOMY, STREAMS, names, prompt


def holding(in_use=(), loaded=()):
    return report(adapters=AdapterLoad(2, in_use, [*in_use, *loaded], 100.0), running=len(in_use))


def place(admission, **adapters):
    for name, adapter in adapters.items():
        admission.submit(ticket(name, adapter=adapter), 0)
    return placed(admission.decide(0))


def test_a_request_prefers_its_adapter_in_use_then_loaded_and_then_a_free_slot():
    admission = admission_over(a=holding([1, 2]), b=holding([3], [4]), c=holding([5]))
    assert place(admission, used=2, loaded=4, new=6, none_free=7) == {
        "used": "a",
        "loaded": "b",
        "new": "c",
    }


def test_the_pacer_starts_only_prompts_whose_adapters_fit_the_slots():
    room = ROOMY._replace(adapters=frozenset([1]), adapter_slots=2)
    prompts = [prompt(str(adapter), 20, adapter=adapter) for adapter in (2, 3, 1, 0)]
    assert names(exact_pacer().plan(STREAMS, room, prompts, 0)) == ["2", "1", "0"]


def test_best_effort_work_gives_up_an_adapter_slot():
    room = ROOMY._replace(adapters=frozenset([1]), adapter_slots=1)
    for adapter, must in (1, False), (2, True):
        timely = Work(NOBODY, [prompt("a", 20, adapter=adapter)])
        assert best_effort.must_preempt(exact_pacer(), timely, 1, room) == must


def test_the_adapter_that_goes_is_the_least_recent_that_nobody_needs():
    cache = AdapterCache(2, 3)
    for adapter in 1, 2, 3:
        assert cache.make_room({}) is None
        cache.loaded(adapter, 80)
    assert cache.use(1) and cache.make_room({2}) == 3 and not cache.use(3)


def test_an_idle_replica_is_wanted_by_nobody():
    assert admission_over(a=report()).replicas_wanted(10_000) == {"a": 0}
