"""A user's server that has GPUs, or is about to."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from gpu_spawner.core import hardware
from gpu_spawner.core.grant import CLAIM_ANNOTATION, GRANT_ANNOTATION, GROUPS_ANNOTATION
from gpu_spawner.core.pods import Demand, read_demand

_SCHEDULED = ("PodScheduled", "True")


@dataclass(frozen=True, slots=True)
class Server:
    user: str
    name: str
    gpus: int
    demand: Demand | None = None
    """None while it waits in line."""
    claim_id: str | None = None
    grant: Mapping[str, Any] | None = None
    """As on its pod. None before it has one, and for a server that was started without gpu-spawner."""
    node: str | None = None
    placed_at: str | None = None
    """When it got that node, as Kubernetes writes a time."""
    groups: tuple[str, ...] = ()
    """The user's, when its pod was made."""


def read_server(manifest: Mapping[str, Any], site_resources: Collection[str]) -> Server | None:
    """By KubeSpawner's own annotations, so that a server started without gpu-spawner counts too."""
    metadata, demand = manifest["metadata"], read_demand(manifest["spec"])
    annotations = metadata.get("annotations") or {}
    user, gpus = (
        annotations.get("hub.jupyter.org/username"),
        hardware.count_gpus(demand.requests, site_resources),
    )
    if not user or not gpus or metadata.get("deletionTimestamp"):
        return None
    node = manifest["spec"].get("nodeName")
    return Server(
        user=user,
        name=annotations.get("hub.jupyter.org/servername") or "",
        gpus=gpus,
        demand=demand,
        claim_id=annotations.get(CLAIM_ANNOTATION),
        grant=json.loads(annotations.get(GRANT_ANNOTATION) or "null"),
        node=node,
        placed_at=_placed_at(manifest) if node else None,
        groups=tuple(json.loads(annotations.get(GROUPS_ANNOTATION) or "[]")),
    )


def _placed_at(manifest: Mapping[str, Any]) -> str | None:
    """A pod that names its node itself is never scheduled."""
    conditions = (manifest.get("status") or {}).get("conditions") or ()
    times = (c.get("lastTransitionTime") for c in conditions if (c["type"], c["status"]) == _SCHEDULED)
    moment: str | None = next(times, None) or manifest["metadata"].get("creationTimestamp")
    return moment
