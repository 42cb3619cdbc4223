import json

from gpu_spawner.sandbox.objects import node
from tests.support.cluster import eventually


def test_a_watch_sees_a_pod_though_something_else_has_changed_since(cluster):
    job = cluster.hold("somewhere", {})
    eventually(lambda: cluster.api.get(job)["status"]["phase"] == "Running")
    cluster.add(node("later"))
    path, only = "/api/v1/pods", {"fieldSelector": "spec.nodeName=somewhere"}
    assert next(cluster.api.watch(path, **only))["object"]["metadata"]["name"] == "job"
    with cluster.api._send("GET", path, params={"watch": 1, **only}, stream=True) as without_version:
        assert json.loads(next(without_version.iter_lines()))["type"] == "ADDED"
