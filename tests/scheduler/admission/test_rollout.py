import pytest

from scheduler.admission.rollout import Member, may_take_over, must_stay

OLD, NEW, GOING = Member("old", False), Member("new", False), Member("old", True)


@pytest.mark.parametrize(
    ("gateways", "replicas", "may"),
    [
        pytest.param({"new"}, [], True, id="a first start"),
        pytest.param({"old", "new"}, [OLD], False, id="no new replica yet"),
        pytest.param({"old", "new"}, [OLD, OLD, NEW], False, id="too few"),
        pytest.param({"old", "new"}, [OLD, GOING, NEW], True, id="as many"),
        pytest.param({"old", "new"}, [GOING], True, id="the only GPU has to be handed on"),
        pytest.param({"new"}, [OLD], True, id="the old gateways have died"),
    ],
)
def test_when_a_new_gateway_takes_clients(gateways, replicas, may):
    assert may_take_over("new", gateways, replicas) is may


@pytest.mark.parametrize(
    ("gateways", "others", "changing", "must"),
    [
        pytest.param({"old"}, [NEW], True, True, id="the new gateway is loading"),
        pytest.param({"old", "new"}, [NEW], False, True, id="the old gateway is draining"),
        pytest.param({"old", "new"}, [OLD], True, False, id="another has its weights"),
        pytest.param({"new"}, [NEW], True, False, id="the old gateway has gone"),
        pytest.param({"old"}, [], False, False, id="it is scaled to zero"),
    ],
)
def test_when_a_stopping_replica_serves_on(gateways, others, changing, must):
    assert must_stay("old", gateways, [GOING, *others], changing) is must
