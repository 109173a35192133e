"""What `paceline serve` says that it is waiting for."""

import pytest
from ray.serve.schema import ApplicationStatusOverview, DeploymentStatusOverview

from actors.admission.serve_view import lack
from cluster.launch.driver import awaited


def application(**states):
    parts = {
        name: DeploymentStatusOverview("UPDATING", "CONFIG_UPDATE_STARTED", {state: 1}, "")
        for name, state in states.items()
    }
    return ApplicationStatusOverview("DEPLOYING", "", 0.0, parts)


@pytest.mark.parametrize(
    ("gateway", "worker", "said"),
    [
        ("STARTING", "STARTING", "Worker to load weights, compile kernels and calibrate"),
        ("STARTING", "RUNNING", "Gateway to start"),
        ("RUNNING", "RUNNING", ""),
    ],
)
def test_it_names_the_part_that_is_slowest_to_start(gateway, worker, said):
    assert awaited({}, application(Admission="RUNNING", Gateway=gateway, Worker=worker)) == said


def test_a_replica_with_no_place_is_not_said_to_be_loading():
    why = lack({"GPU": 8}, 2, [{"GPU": 8}], {"GPU": 8})
    assert awaited({"large": why}, application(Worker="STARTING")) == (
        "large: A replica needs 2 workers at once, each with 8 GPU on one node. "
        "The cluster's nodes are large enough for 1"
    )
