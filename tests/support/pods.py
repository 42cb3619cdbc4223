"""Reading a pod manifest."""


def env(pod, container=0):
    return {item["name"]: item.get("value") for item in pod["spec"]["containers"][container].get("env", [])}


def limits(pod):
    return pod["spec"]["containers"][0].get("resources", {}).get("limits", {})


def tolerated(pod):
    """The keys, without those that Kubernetes adds to every pod."""
    keys = {item.get("key", "") for item in pod["spec"].get("tolerations", [])}
    return keys - {"node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable"}


def assert_no_gpu(pod, tolerates=()):
    for container in pod["spec"]["containers"]:
        resources = container.get("resources", {})
        assert {*resources.get("limits", {}), *resources.get("requests", {})} <= {"cpu", "memory"}
    assert tolerated(pod) == set(tolerates)
    assert env(pod)["NVIDIA_VISIBLE_DEVICES"] == "void"
    assert not [name for name in env(pod) if name.startswith(("GPU_SPAWNER", "TF_", "XLA_"))]
    assert not [key for key in pod["metadata"].get("annotations", {}) if key.startswith("gpu-spawner/")]
    assert "runtimeClassName" not in pod["spec"]
    assert "gpu-spawner-shm" not in [volume["name"] for volume in pod["spec"].get("volumes", [])]
