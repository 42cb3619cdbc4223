"""Small clusters and requests, from a seed. Amounts are round, so that many pods fit exactly or just miss."""

import random
from dataclasses import dataclass

from gpu_spawner.sandbox import objects
from gpu_spawner.sandbox.agent import NEVER_STARTS
from gpu_spawner.sandbox.cluster import HUB_NAMESPACE
from tests.support.agreement.machines import CARDS, Machine, some_machine
from tests.support.cluster import OTHER_NAMESPACE
from tests.support.nodes import GPU, priority_class

SITE_LABEL = "agreement/site"
"""Sites stand side by side in one sandbox, and each one's pods select its own nodes by this label."""
LINGERING = "agreement/lingering"
"""A finalizer, without which the sandbox would finish a deletion at once."""

CONFIG = {
    "tolerate": ["dedicated=gpu:NoSchedule"],
    "reservations": [{"name": "course", "groups": ["students"], "taint": "reserved=course:NoSchedule"}],
}
GPU_TAINTS = [f"{GPU}=present:NoSchedule", f"{GPU}:NoExecute", "amd.com/gpu:NoSchedule", "sku=gpu:NoSchedule"]
_OTHER_TAINTS = ["team=a:NoSchedule", "team=b:NoSchedule", "team=a:NoExecute", "spot=true:PreferNoSchedule"]
_TOLERATIONS = [
    {"key": "team", "operator": "Exists"},
    {"key": "team", "value": "a"},
    {"key": "team", "operator": "Equal", "value": "a", "effect": "NoSchedule"},
    {"key": "team", "operator": "Exists", "effect": "NoExecute"},
    {"operator": "Exists"},
]
_EXPRESSIONS = [
    {"key": "zone", "operator": "In", "values": ["a", "b"]},
    {"key": "zone", "operator": "NotIn", "values": ["a"]},
    {"key": "disk", "operator": "Exists"},
    {"key": "disk", "operator": "DoesNotExist"},
    {"key": "disk", "operator": "NotIn", "values": ["hdd"]},
    {"key": "rack", "operator": "Gt", "values": ["2"]},
    {"key": "rack", "operator": "Lt", "values": ["10"]},
    {"key": "nvidia.com/gpu.sharing-strategy", "operator": "NotIn", "values": ["mps"]},
]
_PRIORITIES = [
    priority_class("placeholder", -10),
    priority_class("high", 100),
    priority_class("patient", 100, preemptionPolicy="Never"),
    priority_class("urgent", 1000),
]
_PRIORITY_NAMES = ["", "", *(each["metadata"]["name"] for each in _PRIORITIES)]
_RUNTIME = {
    "apiVersion": "node.k8s.io/v1",
    "kind": "RuntimeClass",
    "metadata": {"name": "heavy"},
    "handler": "heavy",
    "overhead": {"podFixed": {"cpu": "1", "memory": "2Gi"}},
}


def shared_objects(default_priority):
    """What all sites have in common."""
    default = [priority_class("usual", default_priority, globalDefault=True)] if default_priority else []
    return [_RUNTIME, *_PRIORITIES, *default]


@dataclass
class Tenant:
    """Someone else's pod, or ResourceClaim."""

    manifest: dict
    status: dict | None = None


class Site:
    """A few nodes, what runs on them, and a hub's user. The same name gives the same site."""

    def __init__(self, name):
        self.name = name
        self._rng = rng = random.Random(name)
        self.groups = rng.choice([[], ["students"]])
        self._priority = rng.choice(_PRIORITY_NAMES)
        cards = rng.sample(list(CARDS), 2)
        self.machines = [some_machine(rng, f"{name}-{i}", cards) for i in range(rng.randint(3, 5))]
        for machine in self.machines:
            self._furnish(machine)
        self.tenants = [
            self._tenant(machine, f"{machine.name}-{i}")
            for machine in self.machines
            for i in range(rng.randint(0, 3))
        ]
        self.tenants += [self._device_holder(m) for m in self.machines if m.devices and self._chance(0.6)]

    def next_request(self):
        """Mostly for something that the site has, so that the verdict depends on room and reach."""
        kind, most = self._rng.choice([each for machine in self.machines for each in machine.units.items()])
        request = {"count": self._rng.choice([1, 1, 1, 2, 2, most]) if kind.mode == "exclusive" else 1}
        for key, value, chance in (
            ("model", kind.card, 0.7),
            ("mode", kind.mode, 0.6),
            ("mig_profile", kind.profile, 0.5),
            ("min_memory_gb", kind.memory_gb, 0.2),
            ("model", self._rng.choice(list(CARDS)), 0.03),
        ):
            if self._chance(chance) and value:
                request[key] = value
        return request

    def next_pod(self, name):
        """The site's pod, before it has a GPU."""
        rng = self._rng
        spec = self._workload() | {
            "nodeSelector": {SITE_LABEL: self.name} | ({"disk": "ssd"} if self._chance(0.07) else {}),
            "tolerations": rng.sample(_TOLERATIONS, rng.choice([0, 1, 1, 2])),
            "priorityClassName": self._priority,
        }
        if self._chance(0.3):
            terms = {"nodeSelectorTerms": [self._term() for _ in range(rng.randint(1, 3))]}
            spec["affinity"] = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}}
        pod = objects.pod(name, HUB_NAMESPACE, None, {}, **spec)
        pod["metadata"]["labels"] = {SITE_LABEL: self.name}
        return pod

    def _chance(self, probability):
        return self._rng.random() < probability

    def _furnish(self, machine: Machine):
        rng, manifest = self._rng, machine.node
        labels = {SITE_LABEL: self.name, "zone": rng.choice("abc"), "rack": rng.choice(["2", "3", "10", "x"])}
        labels |= rng.choice([{}, {"disk": "ssd"}, {"disk": "ssd"}, {"disk": "hdd"}])
        manifest["metadata"]["labels"] |= labels
        manifest["status"]["allocatable"] |= {
            "cpu": rng.choice(["6", "7500m", "8", "16"]),
            "memory": rng.choice(["12Gi", "16Gi", "16G", "32Gi"]),
            "ephemeral-storage": "20Gi",
            "pods": rng.choice(["3", "110", "110", "110"]),
        }
        taints = rng.sample(GPU_TAINTS + CONFIG["tolerate"], rng.randint(0, 2))
        taints += [rng.choice(_OTHER_TAINTS)] if self._chance(0.2) else []
        if self._chance(0.1):
            taints.append(CONFIG["reservations"][0]["taint"])
            machine.is_barred = not self.groups
        trouble = rng.choice(["cordoned", "not ready", "leaving"]) if self._chance(0.12) else None
        machine.is_barred |= bool(trouble)
        if trouble == "not ready":
            manifest["status"]["conditions"] = [{"type": "Ready", "status": "False"}]
            taints.append("node.kubernetes.io/not-ready:NoSchedule")
        elif trouble == "leaving":
            taints.append("ToBeDeletedByClusterAutoscaler=1:NoSchedule")
        one_each = {(t["key"], t["effect"]): t for t in objects.node("", taints=taints)["spec"]["taints"]}
        manifest["spec"] = {"taints": list(one_each.values()), "unschedulable": trouble == "cordoned"}

    def _tenant(self, machine, name):
        rng = self._rng
        spec = self._workload() | {"priorityClassName": rng.choice(_PRIORITY_NAMES)}
        spec |= {"runtimeClassName": "heavy"} if self._chance(0.1) else {}
        kind, units = rng.choice(list(machine.units.items()))
        if not kind.product and self._chance(0.7):
            holder = rng.choice(spec["containers"] + spec["initContainers"])
            holder["resources"].setdefault("limits", {})[kind.resource] = str(rng.randint(1, -(-units // 2)))
        tenant = Tenant(objects.pod(name, OTHER_NAMESPACE, machine.name, {}, **spec))
        tenant.manifest["metadata"]["labels"] = {SITE_LABEL: self.name}
        match rng.choices(["holding", "finished", "terminating", "gated", "resizing"], [12, 3, 3, 1, 2]):
            case ["finished"]:
                tenant.status = {"phase": rng.choice(["Succeeded", "Failed"])}
            case ["terminating"]:
                tenant.manifest["metadata"]["finalizers"] = [LINGERING]
            case ["gated"]:
                tenant.manifest["spec"] |= {"nodeName": None, "schedulingGates": [{"name": "queue"}]}
            case ["resizing"]:
                tenant.status = self._resizing(spec["containers"][0]["resources"])
        return tenant

    def _device_holder(self, machine):
        index = self._rng.randrange(len(machine.devices))
        metadata = {"name": machine.name, "namespace": HUB_NAMESPACE, "labels": {SITE_LABEL: self.name}}
        held = {"request": "gpu", "driver": "gpu.nvidia.com", "pool": machine.name, "device": f"gpu-{index}"}
        return Tenant(
            machine.devices[index].claim(metadata, 1), {"allocation": {"devices": {"results": [held]}}}
        )

    def _resizing(self, resources):
        """The pod's spec was changed in place, and the kubelet has not followed yet, or never will."""
        had = resources.get("limits", {}) | resources.get("requests", {}) | self._amounts()
        container = {"name": "notebook", "image": NEVER_STARTS, "allocatedResources": had}
        reason = self._rng.choice(["Deferred", "Infeasible"])
        return {
            "phase": "Running",
            "containerStatuses": [container | {"resources": {"requests": had}}],
            "conditions": [{"type": "PodResizePending", "status": "True", "reason": reason}],
        }

    def _workload(self):
        rng = self._rng
        spec = {
            "containers": [self._container(name) for name in ["notebook", "proxy"][: rng.choice([1, 1, 2])]],
            "initContainers": [
                self._container(f"init-{i}") | rng.choice([{}, {"restartPolicy": "Always"}])
                for i in range(rng.choice([0, 0, 0, 1, 2, 3]))
            ],
        }
        if self._chance(0.08):  # amounts for the pod as a whole, which its containers' must not exceed
            for container in spec["containers"] + spec["initContainers"]:
                container["resources"] = rng.choice([{}, {"requests": {"cpu": "500m"}}])
            spec["resources"] = {rng.choice(["requests", "limits"]): {"cpu": "4", "memory": "8Gi"}}
        return spec

    def _container(self, name):
        amounts = self._amounts() | ({"ephemeral-storage": "12Gi"} if self._chance(0.05) else {})
        roomy = {"requests": amounts, "limits": {"cpu": "64", "memory": "1Ti"}}
        resources = self._rng.choice([{}, {"requests": amounts}, {"limits": amounts}, roomy])
        return {"name": name, "image": NEVER_STARTS, "resources": resources}

    def _amounts(self):
        return {
            "cpu": self._rng.choice(["0", "500m", "0.5", "1", "1", "2", "4"]),
            "memory": self._rng.choice(["512Mi", "1Gi", "1e9", "2Gi", "4G", "8Gi"]),
        }

    def _term(self):
        rng = self._rng
        term = {"matchExpressions": rng.sample(_EXPRESSIONS, rng.choice([0, 1, 1, 1, 2]))}
        if self._chance(0.2):
            values, operator = [rng.choice(self.machines).name], rng.choice(["In", "NotIn"])
            term["matchFields"] = [{"key": "metadata.name", "operator": operator, "values": values}]
        return term
