from types import SimpleNamespace

import pytest
from ray.serve.autoscaling_policy import _apply_autoscaling_config
from ray.serve.config import AutoscalingConfig

from actors.autoscaling import by_demand


@pytest.mark.parametrize(
    ("demands", "running", "target", "wanted"),
    [
        pytest.param([], 3, 3, 3, id="no report changes nothing"),
        pytest.param([1.4, 1.3], 2, 2, 3, id="overload adds replicas"),
        pytest.param([0.9, 0.8], 2, 2, 2, id="busy replicas stay"),
        pytest.param([0.2, 0.1, 0.3], 3, 3, 1, id="a light load gathers on one"),
        pytest.param([0.1], 3, 3, 3, id="workers that have yet to report are not stopped"),
        pytest.param([], 0, 3, 3, id="the first replicas are not cancelled as they start"),
        pytest.param([2.5], 1, 3, 3, id="replicas that are starting are not asked for twice"),
        pytest.param([0.2, 0.1], 2, 3, 1, id="one that cannot be scheduled holds no others"),
        pytest.param([0.0], 1, 2, 0, id="nor does it keep an idle group awake"),
    ],
)
def test_policy(demands, running, target, wanted):
    metrics = {"demand": dict(enumerate(demands))} if demands else None
    context = SimpleNamespace(
        aggregated_metrics=metrics,
        current_num_replicas=running,
        target_num_replicas=target,
        total_num_requests=0,
    )
    assert by_demand(context)[0] == wanted


@pytest.mark.parametrize(("demand", "gives_way", "wanted"), [(0, 0, 1), (0, 1, 0), (0.1, 1, 1)])
def test_an_idle_group_that_gives_way_does_not_wait_out_serve_s_delay(demand, gives_way, wanted):
    config = AutoscalingConfig(min_replicas=0, downscale_delay_s=300)
    context = SimpleNamespace(
        aggregated_metrics={"demand": {0: demand}, "gives_way": {0: gives_way}},
        current_num_replicas=1,
        target_num_replicas=1,
        total_num_requests=0,
        config=config,
        policy_state={},
    )
    assert _apply_autoscaling_config(by_demand)(context)[0] == wanted
    assert config.downscale_delay_s == 300
