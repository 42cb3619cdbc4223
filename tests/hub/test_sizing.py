"""What the real API server and scheduler make of `per_gpu`, `images` and reservations by `node_selector`."""

from gpu_spawner.sandbox.api import path_of
from gpu_spawner.sandbox.objects import node
from tests.support.nodes import GPU, a100, t4
from tests.support.pods import env

CONFIG = """
c.KubeSpawner.image = "python"
c.KubeSpawner.profile_list = [
    {"display_name": "Python"},
    {"display_name": "R", "kubespawner_override": {"image": "r", "mem_limit": "4G", "cpu_guarantee": 1}},
    {"display_name": "Own", "kubespawner_override": {
        "image": "octave", "extra_resource_limits": {"nvidia.com/gpu": 2},
    }},
]
c.GPUSpawner.gpu_config = {
    "models": {"A100": {"per_gpu": {"cpu": 8, "memory": "60G"}}},
    "pod": {"images": {"python": "python-cuda", "r": "r-cuda"}},
    "reservations": [{"name": "vision", "groups": ["vision"], "node_selector": {"owner": "vision"}}],
}
gpu_spawner.configure(c)
"""


def notebook(pod):
    container = pod["spec"]["containers"][0]
    sides = (container["resources"].get(side, {}) for side in ("requests", "limits"))
    return container["image"], *((each.get("cpu"), each.get("memory")) for each in sides)


def test_a_server_has_the_size_and_the_image_that_go_with_its_gpus(hub, cluster):
    limits = {"limits": [{"type": "Container", "default": {"cpu": "2"}}]}
    metadata = {"name": "defaults", "namespace": "jupyterhub"}
    cluster.add(
        {"apiVersion": "v1", "kind": "LimitRange", "metadata": metadata, "spec": limits},
        a100(resources={"cpu": 30}),
        node("cpu"),
    )
    hub.catch_up()
    ada, bob, carol = hub.user(), hub.user(), hub.user()
    pod = ada.start({"profile": "r", "gpu_count": 1})
    assert notebook(pod) == ("r-cuda", ("8", "60Gi"), ("8", "60Gi"))
    assert (env(pod)["MEM_LIMIT"], env(pod)["JUPYTER_IMAGE"]) == (str(60 * 2**30), "r-cuda")

    bob.ask({"profile": "own"})
    bob.hear("no GPU version of the image octave")
    assert bob.outcome() is None
    assert notebook(bob.pod) == ("octave", ("16", "120Gi"), ("16", None))

    (offer,) = hub.offers(carol.token)
    assert (offer["per_gpu"], offer["free"]) == ({"cpu": 8, "memory_bytes": 60 * 2**30}, 0)
    assert "the server needs 8 CPU beside them" in carol.refusal({"gpu_count": 1})
    carol.wait(1, gpu_count=1)
    ada.stop()
    assert carol.outcome() is None
    assert notebook(carol.pod) == ("python-cuda", ("8", "60Gi"), ("8", None))
    assert notebook(ada.start({"profile": "r"})) == ("r", ("1", str(4 * 2**30)), ("2", str(4 * 2**30)))


def test_only_members_cpu_servers_can_run_on_a_selected_node(hub, cluster):
    owned = node("owned", {"cpu": 500, "memory": "2Ti"}, {"owner": "vision"})
    cluster.add(owned, node("small", {"pods": 1}))
    hub.catch_up()
    assert hub.user().start()["spec"]["nodeName"] == "small"
    assert hub.user(groups=["vision"]).start()["spec"]["nodeName"] == "owned"


def test_a_cordoned_model_is_listed_apart_and_its_waiters_are_told(hub, cluster):
    cluster.add(only := t4())
    job = cluster.hold("t4", {GPU: 1})
    hub.catch_up()
    (user := hub.user()).wait(1, gpu_model="t4")
    cluster.api.patch(path_of(only), {"spec": {"unschedulable": True}})
    user.hear(why := "The only node with such GPUs is cordoned for maintenance.")
    answer = hub.api("GET", "/gpu/offers", user.token).json()
    assert answer["offers"] == []
    (away,) = answer["out_of_service"]
    assert (away["model"], away["waiting"], away["reason"]) == ("T4", 1, why)
    cluster.api.delete(job)
    cluster.api.patch(path_of(only), {"spec": {"unschedulable": False}})
    assert user.outcome() is None
