"""Neither YuniKorn nor Kueue runs here: the tests do to the pod what they would."""

import time

from gpu_spawner.sandbox.api import path_of
from gpu_spawner.sandbox.objects import event, node
from tests.support.cluster import eventually
from tests.support.hub import running_hub
from tests.support.nodes import GPU, t4

YUNIKORN = """
c.KubeSpawner.start_timeout = 3
c.JupyterHub.active_server_limit = 6
c.KubeSpawner.profile_list = [
    {"display_name": "Plain"},
    {"display_name": "Own", "kubespawner_override": {"extra_resource_limits": {"nvidia.com/gpu": 1}}},
]
c.GPUSpawner.gpu_config = {
    "max_waiting": 0,
    "pod": {"scheduler": {"kind": "yunikorn", "queue": "root.all", "group_queues": {"lab": "root.lab"}}},
}
gpu_spawner.configure(c)
"""
KUEUE = """
def webhook(spawner, pod):
    if "kueue.x-k8s.io/queue-name" in pod.metadata.labels:
        pod.spec.scheduling_gates = [{"name": "kueue.x-k8s.io/admission"}]
    return pod

c.KubeSpawner.modify_pod_hook = webhook
c.GPUSpawner.gpu_config = {"pod": {"scheduler": {"kind": "Kueue", "queue": "notebooks"}}}
gpu_spawner.configure(c)
"""


def pod_of(user):
    eventually(lambda: user.pod is not None)
    return {"apiVersion": "v1", "kind": "Pod", **user.pod}


def test_pods_wait_in_yunikorns_queues_beyond_start_timeout(sandbox, cluster):
    cluster.add(t4(), node("cpu"))
    job = cluster.hold("t4", {GPU: 1})
    with running_hub(sandbox, YUNIKORN) as hub:
        hub.expect_free({"T4": 0})
        member, other, late = hub.user(groups=["lab"]), hub.user(), hub.user()
        assert late.refusal({"gpu_count": 1}).startswith("The only T4 GPU is in use.")
        for user, queue in ((member, "root.lab"), (other, "root.all")):
            assert user.ask({"gpu_count": 1, "gpu_wait": True}) is None
            user.hear(f"waits for 1 T4 GPU in the YuniKorn queue {queue}")
            pod = pod_of(user)
            assert (pod["spec"]["schedulerName"], pod["metadata"]["labels"]["yunikorn.apache.org/queue"]) == (
                "yunikorn",
                queue,
            )
        own = hub.user()
        assert own.ask({"profile": "own"}) is None
        assert pod_of(own)["spec"]["schedulerName"] == "yunikorn"
        assert "Too many servers are waiting" in late.refusal({"gpu_count": 1, "gpu_wait": True})

        cluster.api.create(event(pod_of(other), "TaskRejected", "queue root.all does not exist", "yunikorn"))
        assert other.outcome().startswith("The queue rejected your server")
        time.sleep(4)
        assert own.pod
        cluster.api.delete(job)
        binding = {"metadata": {"name": member.pod["metadata"]["name"]}, "target": {"name": "t4"}}
        cluster.api.post(f"{path_of(pod_of(member))}/binding", binding)
        assert member.outcome() is None
        hub.stop_all()


def test_a_pod_that_kueue_holds_back_is_explained_and_cpu_pods_are_not_queued(sandbox, cluster):
    cluster.add(t4(), node("cpu"))
    with running_hub(sandbox, KUEUE) as hub:
        hub.expect_free({"T4": 1})
        user = hub.user()
        assert user.ask({"gpu_count": 1}) is None
        assert "scheduling gates" in user.hear("waits for its turn in the cluster's queue")["html_message"]
        hub.user().start({})
        cluster.api.patch(path_of(pod_of(user)), {"spec": {"schedulingGates": None}})
        assert user.outcome() is None
        assert user.pod["spec"]["schedulerName"] == "default-scheduler"
        hub.stop_all()
