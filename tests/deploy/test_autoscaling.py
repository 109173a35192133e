from types import SimpleNamespace

import pytest

from actors.autoscaling import by_demand


@pytest.mark.parametrize(
    ("demands", "target", "wanted"),
    [
        pytest.param([], 3, 3, id="no report changes nothing"),
        pytest.param([1.4, 1.3], 2, 3, id="overload adds replicas"),
        pytest.param([0.9, 0.8], 2, 2, id="busy replicas stay"),
        pytest.param([0.2, 0.1, 0.3], 3, 1, id="a light load gathers on one"),
        pytest.param([0.1], 3, 3, id="replicas that are starting are not cancelled"),
        pytest.param([2.5], 3, 3, id="nor are they asked for twice"),
    ],
)
def test_policy(demands, target, wanted):
    metrics = {"demand": dict(enumerate(demands))} if demands else None
    context = SimpleNamespace(
        aggregated_metrics=metrics, target_num_replicas=target, total_num_requests=0
    )
    assert by_demand(context)[0] == wanted
