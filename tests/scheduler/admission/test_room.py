import pytest

from scheduler.admission.room import PATIENCE_MS, Deployed, GivingWay

GPU, NODES = {"GPU": 1}, [{"GPU": 2, "CPU": 8}]
IDLE_SINCE_MS = {"a1": 500, "b1": 100}


def sleeper(name, needs=GPU, **state):
    return Deployed(needs, [f"{name}1"], may_sleep=True, **state)


def fleet(**changes):
    return {"a": sleeper("a"), "b": sleeper("b"), "c": sleeper("c", has_unplaced=True)} | changes


@pytest.mark.parametrize(
    ("groups", "idle", "going"),
    [
        pytest.param(fleet(), {}, ["b1"], id="the longest idle"),
        pytest.param(fleet(), {"b1": None}, ["a1"], id="never one in use"),
        pytest.param(fleet(), {"a1": None, "b1": None}, (), id="nobody if all are in use"),
        pytest.param(fleet(c=sleeper("c")), {}, (), id="nobody if all have a place"),
        pytest.param(fleet(b=Deployed(GPU, ["b1"])), {}, ["a1"], id="never one with a minimum"),
        pytest.param(fleet(d=Deployed(GPU, [], has_stopping=True)), {}, (), id="one at a time"),
    ],
)
def test_who_gives_way(groups, idle, going):
    assert GivingWay().choose(groups, NODES, IDLE_SINCE_MS | idle, 1000) == going


def test_a_gpu_of_another_type_is_of_no_use():
    h100, l4 = ({"GPU": 1, f"accelerator_type:{kind}": 0.001} for kind in ("H100", "L4"))
    groups = {"a": sleeper("a", h100), "b": sleeper("b", l4)}
    groups["c"] = sleeper("c", h100, has_unplaced=True)
    assert GivingWay().choose(groups, [h100, l4], IDLE_SINCE_MS, 1000) == ["a1"]


def test_a_replica_whose_pod_may_be_starting_gets_time_to_find_its_own_place():
    groups = fleet(c=sleeper("c", GPU | {"c-slot": 1}, has_unplaced=True))
    giving_way = GivingWay()
    assert not giving_way.choose(groups, NODES, IDLE_SINCE_MS, 1000)
    assert giving_way.choose(groups, NODES, IDLE_SINCE_MS, 1000 + PATIENCE_MS) == ["b1"]
