"""Whose servers and hours are whose: after a rename, after a deletion, and in a profile's own namespace."""

import re

from gpu_spawner.sandbox import objects
from gpu_spawner.sandbox.agent import NEVER_STARTS
from gpu_spawner.sandbox.api import path_of
from gpu_spawner.sandbox.cluster import HUB_NAMESPACE
from tests.support.cluster import OTHER_NAMESPACE, eventually
from tests.support.hub import User
from tests.support.nodes import GPU, a100
from tests.support.pods import env

CONFIG = f"""
c.KubeSpawner.profile_list = [
    {{"display_name": "Plain", "slug": "plain"}},
    {{"display_name": "Away", "slug": "away", "kubespawner_override": {{"namespace": {OTHER_NAMESPACE!r}}}}},
    {{"display_name": "Stuck", "slug": "stuck",
     "kubespawner_override": {{"namespace": {OTHER_NAMESPACE!r}, "image": {NEVER_STARTS!r}}}}},
]
c.JupyterHub.init_spawners_timeout = 1
c.GPUSpawner.gpu_config = {{
    "limits": [{{"max_gpus": 1}}, {{"groups": "brief", "gpu_hours_per_week": 1e-7}}],
    "idle": {{"stop_after": "1h"}},
}}
gpu_spawner.configure(c)
"""
ONE = {"gpu_count": 1}
AT_LIMIT = "Your limit is 1 GPU at a time, and your other servers have 1."


def starts(hub, **token):
    """How many each user has in the ledger."""
    return {row["user"]: row["servers"] for row in hub.api("GET", "/gpu/usage", **token).json()["usage"]}


def stop_buttons(hub):
    page = hub.user("admin").log_in().session.get(f"{hub.url}/gpu/admin/now").text
    return {
        name: url for url, name in re.findall(r'data-stop-url="/hub/api([^"]+)" data-name="([^"]+)"', page)
    }


def test_a_renamed_user_keeps_servers_and_hours_and_a_new_user_of_an_old_name_has_none(hub, cluster):
    cluster.add(a100(cards=8))
    hub.catch_up()
    token = env(hub.user("ada").named("lab").start(ONE))["JUPYTERHUB_API_TOKEN"]
    # As the first release made it, or KubeSpawner alone.
    unmarked = path_of({**hub.user("cy").start(ONE), "apiVersion": "v1", "kind": "Pod"})
    cluster.api.patch(unmarked, {"metadata": {"annotations": {"gpu-spawner/user-id": None}}})
    hub.user("admin")
    bob = hub.user("bob")  # the last, so SQLite gives the next user the same number
    metadata = bob.named("lab").start(ONE)["metadata"]
    bob.named("lab").stop()
    assert "used all of your" in hub.user("bob", ["brief"]).refusal(ONE)
    orphan = objects.pod("jupyter-bob--lab", HUB_NAMESPACE, "a100", {GPU: 1})  # as a failed stop leaves one
    orphan["metadata"] |= {key: metadata[key] for key in ("labels", "annotations")}
    cluster.add(orphan)
    hub.api("DELETE", "/users/bob").raise_for_status()
    assert starts(hub)["bob"] == 1
    for old, new in (("ada", "eve"), ("cy", "dee")):
        hub.api("PATCH", f"/users/{old}", json={"name": new}).raise_for_status()
    bob, ada = hub.user("bob", ["brief"]), hub.user("ada", ["brief"])

    for is_restarted in (False, True):
        if is_restarted:
            hub.restart()
        for name in ("eve", "dee"):
            assert AT_LIMIT in User(hub, name, "second").refusal(ONE)
        assert hub.api("POST", "/gpu/activity", token, json={"use": "idle"}).status_code == 200
        assert stop_buttons(hub).keys() == {"eve / lab", "dee"}
        eventually(lambda: starts(hub) == {"eve": 1, "dee": 1, "bob (deleted)": 1})
        assert starts(hub, token=hub.user("eve").token) == {"eve": 1}
        assert starts(hub, token=ada.token) == starts(hub, token=bob.token) == {}
        assert "used all of your" not in ada.log_in().form() + bob.log_in().form()

    assert hub.api("POST", "/gpu/verdict", bob.token, json=ONE).json()["admitted"]
    # Or else his hours would end the server at once.
    hub.api("DELETE", "/groups/brief/users", json={"users": ["bob"]}).raise_for_status()
    bob.start(ONE)
    assert hub.api("DELETE", stop_buttons(hub)["eve / lab"]).ok
    eventually(lambda: cluster.user_pods().keys() == {"cy", "bob", "bob--lab"})


def test_a_server_in_its_profiles_namespace_counts_also_after_a_restart(hub, cluster):
    account = {
        "kind": "ServiceAccount",
        "metadata": {"name": hub.hub.folder.name, "namespace": HUB_NAMESPACE},
    }
    rules = [objects.rule("pods events", "get watch list create delete")]
    role, binding = objects.role_for(account, rules, cluster_wide=False)
    for each in (role, binding):
        each["metadata"] = {**each["metadata"], "namespace": OTHER_NAMESPACE}
    cluster.add(a100(cards=8), role, binding)
    # Another hub's, in the same namespace.
    theirs = objects.pod("jupyter-near", OTHER_NAMESPACE, "a100", {GPU: 1})
    theirs["metadata"]["labels"] = {"component": "singleuser-server"}
    theirs["metadata"]["annotations"] = {"hub.jupyter.org/username": "near"}
    cluster.add(theirs)
    hub.catch_up()
    far = hub.user("far")
    assert far.named("lab").start({**ONE, "profile": "away"}) is None  # no pod in the hub's namespace
    eventually(lambda: starts(hub).get("far") == 1)
    hub.restart()
    assert AT_LIMIT in far.refusal(ONE)
    hub.user("near").start(ONE)
    eventually(lambda: [starts(hub).get(name) for name in ("far", "near")] == [1, 1])

    stop = stop_buttons(hub)["far / lab"]
    assert hub.api("DELETE", stop, hub.user("near").token).status_code == 404
    assert hub.api("DELETE", stop).ok
    eventually(lambda: "far / lab" not in stop_buttons(hub))
    far.start(ONE)
    eventually(lambda: starts(hub)["far"] == 2)

    # No running server is left in that namespace, and the hub is killed while a pod there is starting.
    assert hub.user("slow").ask({**ONE, "profile": "stuck"}) is None
    eventually(lambda: "slow" in starts(hub))
    hub.restart()
    assert AT_LIMIT in User(hub, "slow", "second").refusal(ONE)
    cluster.api.delete(f"/api/v1/namespaces/{OTHER_NAMESPACE}/pods/jupyter-slow")
    hub.restart()  # this one would wait out its `http_timeout` for that server
