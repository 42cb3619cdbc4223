"""Reads whose a pod is and which GPUs it has: `PodSummary` for any pod, `Server` for a user's GPU server."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError

from gpu_spawner.cluster.annotations import (
    CLAIM_ANNOTATION,
    GRANT_ANNOTATION,
    GROUPS_ANNOTATION,
    LEASE_ANNOTATION,
    USER_ANNOTATION,
)
from gpu_spawner.cluster.lease import Lease
from gpu_spawner.cluster.pods import Demand, read_demand
from gpu_spawner.cluster.unmanaged import count_all_gpus, may_use_unmanaged_gpu, unmanaged_gpus
from gpu_spawner.gpus import hardware
from gpu_spawner.k8s.documents import reading
from gpu_spawner.k8s.taints import Taint
from gpu_spawner.k8s.tree import get, text_at, texts_at

_SCHEDULED = ("PodScheduled", "True")
_USER_ID = re.compile(r"[0-9]+T[0-9.]+-[0-9]+")

Value = TypeVar("Value")


@dataclass(frozen=True, slots=True)
class PodSummary:
    namespace: str
    name: str
    node: str
    """The node's name, which is empty until the scheduler has chosen one."""
    labels: Mapping[str, str]
    owners: Mapping[str, str]
    """Maps the kind of each owner, such as `DaemonSet`, to its name."""
    user: str
    """The JupyterHub user. It is empty unless the pod is a user's server."""
    demand: Demand
    has_unmanaged_gpu: bool

    @property
    def title(self) -> str:
        return f"{self.namespace}/{self.name}"

    def tolerates(self, taint: Taint) -> bool:
        return any(each.tolerates(taint) for each in self.demand.tolerations)

    def count_gpus(self, site_resources: Collection[str]) -> int:
        return hardware.count_gpus(self.demand.requests, site_resources)

    def may_use_gpu(self, site_resources: Collection[str]) -> bool:
        return self.has_unmanaged_gpu or self.count_gpus(site_resources) > 0


def summarize_pod(pod: Mapping[str, Any]) -> PodSummary:
    namespace, name = text_at(pod, "metadata", "namespace"), text_at(pod, "metadata", "name")
    with reading(f"pod {namespace}/{name}"):
        owners = pod["metadata"].get("ownerReferences") or ()
        return PodSummary(
            namespace,
            name,
            node=text_at(pod, "spec", "nodeName") or text_at(pod, "status", "nominatedNodeName"),
            labels=texts_at(pod, "metadata", "labels"),
            owners={text_at(owner, "kind"): text_at(owner, "name") for owner in owners},
            user=text_at(pod, "metadata", "annotations", "hub.jupyter.org/username"),
            demand=read_demand(pod["spec"]),
            has_unmanaged_gpu=may_use_unmanaged_gpu(pod),
        )


class _Facts(BaseModel):
    """The grant annotation, as `Grant.facts` writes it. Another release may have written other keys."""

    model_config = ConfigDict(strict=True, extra="allow")

    resource: str
    model: str | None = None
    mode: str | None = None
    mig_profile: str | None = None
    memory_gb: int | None = None
    shared: bool = False
    count: int = 0


_GRANT, _GROUPS = TypeAdapter(_Facts), TypeAdapter(tuple[str, ...])
LEASE = TypeAdapter(Lease)


@dataclass(frozen=True, slots=True)
class Server:
    user: str
    name: str
    gpus: int
    demand: Demand | None = None
    claim_id: str | None = None
    grant: Mapping[str, Any] | None = None
    """The pod's grant annotation. It is None if gpu-spawner did not start the server."""
    node: str | None = None
    placed_at: str | None = None
    """When the pod got its node, as a Kubernetes timestamp."""
    groups: tuple[str, ...] = ()
    """The groups that the user was in when the pod was created."""
    user_id: str | None = None
    """Tells the user from earlier users of the same name, and stays the same after a rename."""
    uid: str | None = None
    """The UID of the server's pod."""
    unmanaged_cards: float = 0
    """How many cards the server gets by a mechanism that gpu-spawner does not manage."""
    namespace: str = ""
    pod_name: str = ""
    hub_url: str | None = None
    """Tells this hub's pods from those of another hub in the same namespace."""
    lease: Lease | None = None


def read_server(manifest: Mapping[str, Any], site_resources: Collection[str]) -> Server | None:
    """Returns the GPU server that a pod is, or None for any other pod and for one that is being deleted.

    The user comes from KubeSpawner's annotation, so a server that was started without gpu-spawner counts too.
    """
    metadata, gpus = manifest["metadata"], count_all_gpus(manifest, site_resources)
    if not gpus or metadata.get("deletionTimestamp") or not (pod := summarize_pod(manifest)).user:
        return None
    annotations = metadata.get("annotations") or {}
    node, facts = manifest["spec"].get("nodeName"), _read(_GRANT, annotations.get(GRANT_ANNOTATION))
    user_id = annotations.get(USER_ANNOTATION) or ""
    return Server(
        user=pod.user,
        name=annotations.get("hub.jupyter.org/servername") or "",
        gpus=gpus,
        demand=pod.demand,
        claim_id=annotations.get(CLAIM_ANNOTATION),
        grant=facts.model_dump(exclude_unset=True) if facts else None,
        node=node,
        placed_at=_placed_at(manifest) if node else None,
        groups=_read(_GROUPS, annotations.get(GROUPS_ANNOTATION)) or (),
        user_id=user_id if _USER_ID.fullmatch(user_id) else None,
        uid=metadata.get("uid"),
        unmanaged_cards=unmanaged_gpus(manifest, site_resources),
        namespace=pod.namespace,
        pod_name=pod.name,
        hub_url=hub_url_of(manifest),
        lease=_read(LEASE, annotations.get(LEASE_ANNOTATION)),
    )


def hub_url_of(manifest: Mapping[str, Any]) -> str | None:
    """Returns the address of the hub that made a pod. Every JupyterHub puts it in the environment."""
    variables = (each for container in manifest["spec"]["containers"] for each in container.get("env") or ())
    return next((each.get("value") for each in variables if each["name"] == "JUPYTERHUB_API_URL"), None)


def is_worth_deleting(manifest: Mapping[str, Any]) -> bool:
    """Whether the pod of a stopped server goes on running.

    A site may keep the pods of servers that have exited, with `delete_stopped_pods`. But one whose sidecar
    still runs would keep its GPUs.
    """
    status = manifest.get("status") or {}
    if manifest["metadata"].get("deletionTimestamp") or status.get("phase") in ("Succeeded", "Failed"):
        return False
    containers = status.get("containerStatuses") or ()
    has_exited = any(each["name"] == "notebook" and get(each, "state", "terminated") for each in containers)
    return not has_exited or bool(text_at(manifest, "metadata", "annotations", CLAIM_ANNOTATION))


def _read(shape: TypeAdapter[Value], annotation: str | None) -> Value | None:
    """Treats a damaged annotation as missing, so that the server's GPUs still count against its user."""
    try:
        return shape.validate_json(annotation) if annotation else None
    except ValidationError:
        return None


def _placed_at(manifest: Mapping[str, Any]) -> str | None:
    """Returns when the pod was scheduled. A pod created with `nodeName` never is, so its creation counts."""
    conditions = (manifest.get("status") or {}).get("conditions") or ()
    times = (c.get("lastTransitionTime") for c in conditions if (c["type"], c["status"]) == _SCHEDULED)
    moment: str | None = next(times, None) or manifest["metadata"].get("creationTimestamp")
    return moment
