"""The scheduler is real. The tests play the kubelet, for pods that the node agent leaves alone."""

import pytest

from gpu_spawner.sandbox.api import path_of
from gpu_spawner.sandbox.objects import event, node
from tests.support.cluster import eventually
from tests.support.hub import at_once
from tests.support.nodes import GPU, t4

CONFIG = """
c.KubeSpawner.profile_list = [
    {"display_name": slug, "slug": slug, "kubespawner_override": override}
    for slug, override in {
        "plain": {},
        "stuck": {"image": "never-starts"},
        "hasty": {"start_timeout": 3},
        "no-runtime": {"extra_pod_config": {"runtimeClassName": "missing"}},
        "zoned": {"volumes": [{"name": "home", "persistentVolumeClaim": {"claimName": "home"}}]},
    }.items()
]

import asyncio
from kubernetes_asyncio.client import CoreV1Api

async def create(api, namespace, pod, create=CoreV1Api.create_namespaced_pod, slow={"jupyter-slow"}):
    created = await create(api, namespace, pod)
    if pod.metadata.name in slow:
        slow.clear()
        await asyncio.sleep(60)
    return created

CoreV1Api.create_namespaced_pod = create
c.GPUSpawner.gpu_config = {"watch": "namespace"}
gpu_spawner.configure(c)
"""


@pytest.fixture
def gpu(hub, cluster):
    cluster.add(t4(cards=6, labels={"zone": "east"}))
    hub.expect_free({"T4": None})


def stuck_pod(user):
    def placed():
        pod = user.pod
        assert pod
        assert pod["spec"].get("nodeName")
        return {"apiVersion": "v1", "kind": "Pod", **pod}

    assert user.ask({"gpu_count": 1, "profile": "stuck"}) is None
    return eventually(placed)


def test_a_pull_that_may_heal_is_waited_for_and_a_missing_image_is_not(hub, cluster, gpu):
    user = hub.user()
    pod = stuck_pod(user)
    cluster.api.create(event(pod, "Failed", 'Failed to pull image "<b>": i/o timeout', "kubelet"))
    heard = user.hear("Downloading your server's image failed, and the machine will try again.")
    assert "&lt;b&gt;" in heard["html_message"]
    assert heard["raw_event"]["reason"] == "Failed"

    cluster.api.create(event(pod, "Failed", 'Failed to pull image "lab": lab: not found', "kubelet"))
    assert user.outcome().startswith("Your server's image does not exist")
    assert user.pod is None


def test_a_pod_that_the_kubelet_rejects_fails_at_once_and_is_removed(hub, cluster, gpu):
    user = hub.user()
    status = {"phase": "Failed", "reason": "UnexpectedAdmissionError", "message": "no healthy devices"}
    cluster.api.patch(f"{path_of(stuck_pod(user))}/status", {"status": status})
    assert user.outcome().endswith("tell your admin. (Kubernetes says: no healthy devices)")
    assert user.pod is None


def test_a_pod_that_is_deleted_or_never_accepted_fails_at_once(hub, cluster, gpu):
    user = hub.user()
    pod = stuck_pod(user)
    user.hear("A machine was found")
    cluster.api.delete(path_of(pod))
    assert "was removed before it started" in user.outcome()
    assert 'RuntimeClass "missing" not found' in user.refusal({"gpu_count": 1, "profile": "no-runtime"})


def test_a_pod_that_kubespawner_creates_anew_after_a_slow_answer_starts(hub, gpu):
    assert hub.user("slow").start({"gpu_count": 1})


def test_storage_in_a_zone_without_the_gpu_fails_at_once(hub, cluster, gpu):
    size = {"storage": "1Gi"}
    west = {"matchExpressions": [{"key": "zone", "operator": "In", "values": ["west"]}]}
    volume = {
        "capacity": size,
        "accessModes": ["ReadWriteOnce"],
        "csi": {"driver": "none", "volumeHandle": "h"},
    }
    claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": size}, "volumeName": "home"}
    bound = {
        "name": "home",
        "namespace": "jupyterhub",
        "annotations": {"pv.kubernetes.io/bind-completed": "yes"},
    }
    volume["nodeAffinity"] = {"required": {"nodeSelectorTerms": [west]}}
    cluster.add(
        node("cpu", labels={"zone": "west"}),
        {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "home"}, "spec": volume},
        {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": bound, "spec": claim},
    )
    refusal = hub.user().refusal({"gpu_count": 1, "profile": "zoned"})
    assert refusal.startswith("Your storage is in a zone that has no such GPU")


def test_gpus_taken_unseen_end_in_a_refusal_not_a_timeout_unless_the_user_waits(hub, cluster, gpu):
    cluster.add(t4("spare", cards=1))
    job = cluster.hold("t4", {GPU: 6})
    cluster.hold("spare", {GPU: 1}, "other")
    patient = hub.user()
    assert patient.ask({"gpu_count": 1, "profile": "hasty", "gpu_wait": True}) is None
    assert "Insufficient nvidia.com/gpu" in patient.hear("in use, so it waits")["html_message"]

    users = [hub.user() for _ in range(6)]
    at_once(lambda user: user.ask({"gpu_count": 1, "profile": "hasty"}), users)
    for user in users:
        assert user.outcome(times_out=True).startswith("Your server did not start within")
    assert "consecutive" not in hub.log
    assert list(cluster.user_pods()) == [patient.name]
    cluster.api.delete(job)
    assert patient.outcome() is None
