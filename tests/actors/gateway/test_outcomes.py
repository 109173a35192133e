from itertools import accumulate

import pytest

from actors.gateway.outcomes import Outcomes
from scheduler.targets import Pace


@pytest.mark.parametrize(
    ("waits_ms", "outcome"),
    [
        ([500] + [50] * 99 + [900], "good"),
        ([501] + [10] * 100, "late"),
        ([100] + [10] * 98 + [51, 51], "uneven"),
        ([100] + [10] * 999 + [1001], "uneven"),
    ],
)
def test_a_stream_is_judged_by_its_first_token_and_its_gaps(waits_ms, outcome):
    outcomes, pace = Outcomes(), Pace(arrived_ms=0, due_ms=500, gap_ms=50)
    for now_ms in accumulate(waits_ms):
        outcomes.latencies("default").token(pace, now_ms)
    assert pace.verdict == outcome
