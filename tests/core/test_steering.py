import pytest

from tests.support.nodes import dra_node, t4
from tests.support.world import World, user_pod

LEAVING = {"taints": [{"key": "ToBeDeletedByClusterAutoscaler", "effect": "NoSchedule"}]}


@pytest.mark.parametrize("build", [lambda name: [t4(name)], dra_node], ids=["device plugin", "DRA"])
@pytest.mark.parametrize("ailment", [{"unschedulable": True}, LEAVING], ids=["cordoned", "leaving"])
def test_a_pod_that_tolerates_everything_is_still_kept_off_an_unwell_node(build, ailment):
    unwell = build("unwell")
    unwell[0]["spec"] |= ailment
    world = World(*build("well"), *unwell, pod=user_pod(tolerations=[{"operator": "Exists"}]))
    assert world.reach(world.ask(count=1)) == ["well"]


def test_an_ordinary_pod_may_use_a_cordoned_node_once_it_is_back():
    cordoned = t4("cordoned")
    cordoned["spec"]["unschedulable"] = True
    world = World(t4("well"), cordoned)
    assert world.reach(world.ask(count=1)) == ["well", "cordoned"]
