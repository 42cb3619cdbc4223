"""A user's server that has GPUs, or is about to."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from gpu_spawner.core import hardware
from gpu_spawner.core.grant import CLAIM_ANNOTATION, GRANT_ANNOTATION
from gpu_spawner.core.pods import Demand, read_demand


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
    name, grant = annotations.get("hub.jupyter.org/servername") or "", annotations.get(GRANT_ANNOTATION)
    return Server(user, name, gpus, demand, annotations.get(CLAIM_ANNOTATION), grant and json.loads(grant))
