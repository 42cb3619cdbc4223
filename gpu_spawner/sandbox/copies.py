"""Copies a saved cluster into the sandbox: its nodes, and the room that its pods take on them.

No pod is copied as it is, because the sandbox would run its command on this machine.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from gpu_spawner.cluster.nodes import SIMULATED_LABEL, is_ready, read_node
from gpu_spawner.cluster.pods import Priority, read_pod
from gpu_spawner.k8s import tree
from gpu_spawner.k8s.tree import get, text_at, texts_at
from gpu_spawner.sandbox import dra, objects
from gpu_spawner.sandbox.api import Object

NAMESPACE = "copied"
Saved = Sequence[tuple[str, tree.Object]]
"""Objects that `read_snapshot` has accepted, each with its kind in lower case."""
_AS_THEY_ARE = {
    "resourceslice": "ResourceSlice",
    "deviceclass": "DeviceClass",
}


def copy_of(saved: Saved, priorities: Mapping[str, Priority]) -> list[Object]:
    nodes = {each["metadata"]["name"]: each for each in (_node(m) for kind, m in saved if kind == "node")}
    return [
        *nodes.values(),
        *_devices(saved),
        *_priority_classes(priorities),
        objects.namespace(NAMESPACE),
        *_pods(saved, nodes),
    ]


def priority_class(name: str, priority: Priority, is_default: bool = False) -> Object:
    return {
        "apiVersion": "scheduling.k8s.io/v1",
        "kind": "PriorityClass",
        "metadata": {"name": name},
        "value": priority.value,
        "preemptionPolicy": "PreemptLowerPriority" if priority.preempts else "Never",
        "globalDefault": is_default,
    }


def _node(manifest: tree.Object) -> Object:
    record, status = read_node(manifest, {}), manifest.get("status") or {}
    labels = {**record.labels, SIMULATED_LABEL: "true"}
    node = objects.node(record.name, texts_at(status, "allocatable"), labels, map(str, record.taints))
    node["metadata"]["annotations"] = texts_at(manifest, "metadata", "annotations")  # HAMi's name its cards
    node["spec"]["unschedulable"] = bool(get(manifest, "spec", "unschedulable"))
    node["spec"]["providerID"] = text_at(manifest, "spec", "providerID")
    node["status"]["capacity"] |= texts_at(status, "capacity")
    node["status"]["conditions"][0]["status"] = str(is_ready(status))
    return node


def _devices(saved: Saved) -> list[Object]:
    """Only the spec is kept: the garbage collector would delete a slice whose owner has another UID here."""
    found = {(each["kind"], each["metadata"]["name"]): each for each in dra.device_classes()}
    for kind, manifest in saved:
        if title := _AS_THEY_ARE.get(kind):
            name = text_at(manifest, "metadata", "name")
            found[title, name] = dra.of_kind(title, name, manifest.get("spec") or {})
    return list(found.values())


def _priority_classes(priorities: Mapping[str, Priority]) -> Iterator[Object]:
    for name, priority in priorities.items():
        if name and not name.startswith("system-"):
            yield priority_class(name, priority, priority is priorities.get(""))


def _pods(saved: Saved, nodes: Mapping[str, Object]) -> Iterator[Object]:
    """A pod with devices keeps its name, so that it can be deleted. The others of a node become one."""
    manifests = {
        f"{text_at(about, 'namespace') or 'default'}.{text_at(about, 'name') or n}": each
        for n, (kind, each) in enumerate(saved)
        if kind == "pod"
        for about in [each.get("metadata")]
    }
    held: dict[tuple[str, str, str], Counter[str]] = {}
    for name, manifest in manifests.items():
        if (pod := read_pod(manifest)) and pod.node and pod.node in nodes:
            present = nodes[pod.node]["status"]["allocatable"]
            amounts = {key: n for key, n in pod.requests.items() if key in present and key != "pods"}
            if not any("/" in key for key in amounts):
                name = ".".join(filter(None, ("others", pod.priority_class, pod.node)))
            held.setdefault((name, pod.node, pod.priority_class), Counter()).update(amounts)
    for (name, node, priority), total in held.items():
        limits = {key: f"{n}m" if key == "cpu" else n for key, n in total.items()}
        yield objects.pod(name[:253].rstrip(".-"), NAMESPACE, node, limits, priorityClassName=priority)
