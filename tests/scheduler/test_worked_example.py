"""The placement and the grant that docs/scheduling.md works through."""

from scheduler.admission.placement import search
from scheduler.worker.chunks import Decodes, Prefill
from scheduler.worker.kv_space import Room
from tests.scheduler.support import admission_over, exact_pacer, report, ticket


def streams(count, free_blocks, **more):
    load = {"running": count, "decodes": count, "context_tokens": count * 1000}
    return report(free_blocks=free_blocks, **load, **more)


def test_the_figures_are_what_the_policy_gives(monkeypatch):
    offers, price = [], search.offer

    def recording(*arguments):
        offers.append(price(*arguments))
        return offers[-1]

    monkeypatch.setattr(search, "offer", recording)
    admission = admission_over(a=streams(40, 5000), b=streams(120, 3000, keys_added=range(24)))
    admission.submit(ticket("large", 100_000), 0)
    admission.submit(ticket("small", 4000, priority=1, prefix_keys=range(31)), 0)
    [placed] = admission.decide(0)
    assert [(o.blocks, o.has_room, round(o.done_in_ms), round(o.cost, 2)) for o in offers] == [
        (6251, False, 10_471, 6.28),
        (6251, False, 13_066, 7.6),
        (251, False, 335, 0.2),
        (251, True, 73, 0.12),
    ]
    assert (placed.ticket_id, placed.replica_id, round(placed.due_in_ms)) == ("small", "b", 963)
    assert placed.grant.step_ms == 50

    pacer = exact_pacer()
    pacer.timer.error = 0.03
    pacer.accept(placed.grant, 0)
    prompt = Prefill("small", 4000, 3072, max_tokens=100, due_ms=963)
    [chunk] = pacer.plan(Decodes(120, 120_000), Room(9999, 9, 9999), [prompt], 0)
    assert chunk.tokens == 928
