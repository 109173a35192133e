"""The placement and the grant that docs/scheduling.md works through."""

import pytest

from scheduler.admission import placement
from scheduler.worker.chunks import Decodes, Prefill
from scheduler.worker.kv_space import Room
from tests.scheduler.support import H100, admission_over, exact_pacer, report, ticket


def streams(count, **more):
    free_blocks = H100.total_blocks - count * 1000 // H100.block_size
    load = {"running": count, "decodes": count, "context_tokens": count * 1000}
    return report(free_blocks=free_blocks, **load, **more)


def test_the_figures_are_what_the_policy_gives(monkeypatch):
    offers, price = [], placement.offer

    def recording(*arguments, **options):
        offers.append(price(*arguments, **options))
        return offers[-1]

    monkeypatch.setattr(placement, "offer", recording)
    admission = admission_over(a=streams(40), b=streams(120, keys_added=range(24)))
    admission.submit(ticket(1, 4000, prefix_keys=range(31)), 0)
    [placed] = admission.decide(0)
    assert [(round(o.work_ms, 1), round(o.cost, 3)) for o in offers] == [
        (89.6, 0.082),
        (22.5, 0.06),
    ]
    assert (placed.replica_id, round(placed.due_in_ms)) == ("b", 963)
    assert placed.grant.step_ms == pytest.approx(34, abs=0.1)

    pacer = exact_pacer()
    pacer.timer.error = 0.03
    pacer.accept(placed.grant, 0)
    prompt = Prefill("1", 4000, 3072, max_tokens=100, due_ms=963)
    [chunk] = pacer.plan(Decodes(120, 120_000), Room(9999, 9, 9999), [prompt], 0)
    assert chunk.tokens == 599
