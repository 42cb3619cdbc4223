"""A Node, reduced to what admission needs."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from gpu_spawner.config.policy import Pool
from gpu_spawner.gpus import hardware
from gpu_spawner.gpus.cards import has_more_units_than_cards
from gpu_spawner.gpus.discovery import Supply, discover
from gpu_spawner.gpus.hami import read_registration
from gpu_spawner.gpus.names import model_of
from gpu_spawner.k8s.quantity import Amounts, parse_amounts
from gpu_spawner.k8s.taints import Taint

HOSTNAME_LABEL = "kubernetes.io/hostname"
SIMULATED_LABEL = "gpu-spawner/simulated"
LEAVING, CORDONED = "is leaving the cluster", "is cordoned"

# Only GPU nodes have these labels. Some of them are set before the driver works.
GPU_NODE_LABELS = (
    "nvidia.com/gpu.product",
    "amd.com/gpu.device-id",
    "gpu.intel.com/product",
    hardware.GKE_ACCELERATOR,
    *(f"{prefix}name" for prefix in hardware.PROVISIONER_PREFIXES),
    "kubernetes.azure.com/accelerator",
    "k8s.amazonaws.com/accelerator",
    "cluster-api/accelerator",
)
GPU_PRESENT_LABEL = "nvidia.com/gpu.present"


@dataclass(frozen=True, slots=True)
class Node:
    name: str
    labels: Mapping[str, str]
    taints: tuple[Taint, ...]
    allocatable: Amounts
    supplies: tuple[Supply, ...]
    has_gpus: bool
    """True for whatever looks like a GPU machine, even if its GPUs do not work or cannot be offered."""
    trouble: str | None
    """Why the node's GPUs cannot be used, as words that follow "the node", such as "is cordoned"."""
    may_be_starting: bool = False
    ailment: str | None = None
    """The part of `trouble` that is about the node itself, and not about its GPUs."""
    also_published: frozenset[str] = frozenset()
    """The DRA resources that are not offered here, because the device plugin advertises the same cards."""
    planned_by: Pool | None = None
    """The pool that can start this machine, if it does not exist yet.

    Only what the pool declares is known.
    """
    provider: str = ""
    """The scheme of its `providerID`, such as `aws`."""
    unknown_resources: tuple[str, ...] = ()
    """Advertised resources that look like GPUs or parts of GPUs, but that gpu-spawner does not offer."""

    def capacity(self, resource: str) -> int:
        return self.allocatable.get(resource, sys.maxsize if self.planned_by else 0)

    def supplies_of(self, resource: str) -> list[Supply]:
        """Returns the supplies that can serve a request for this resource.

        Only DRA can give more than one.
        """
        return [supply for supply in self.supplies if resource in (supply.gpu.resource, supply.alias)]


def read_node(
    manifest: Mapping[str, Any], site_resources: Mapping[str, str], model_label: str | None = None
) -> Node:
    metadata, spec, status = (manifest.get(part) or {} for part in ("metadata", "spec", "status"))
    labels = {sys.intern(str(key)): _text(value) for key, value in (metadata.get("labels") or {}).items()}
    name = _text(metadata["name"])
    taints = tuple(
        Taint(_text(taint["key"]), _text(taint.get("value")), _text(taint.get("effect")) or "NoSchedule")
        for taint in spec.get("taints") or ()
    )
    allocatable = parse_amounts(status.get("allocatable"))
    capacity = parse_amounts(status.get("capacity"))
    installed = [
        key for key, n in capacity.items() if n > 0 and hardware.is_gpu_resource(key, site_resources)
    ]
    hami = read_registration(metadata.get("annotations") or {})
    oversubscribed = [key for key in installed if has_more_units_than_cards(key, labels, capacity)]
    supplies = tuple(
        discover(
            labels,
            allocatable,
            site_resources,
            model_label=model_label,
            oversubscribed=oversubscribed,
            hami=hami,
        )
    )
    unknown = tuple(
        key
        for key, n in sorted(allocatable.items())
        if n > 0 and hardware.may_be_gpu_resource(key) and not hardware.is_gpu_resource(key, site_resources)
    )

    ailment, may_be_starting = None, False
    if metadata.get("deletionTimestamp") or any(taint.means_leaving for taint in taints):
        ailment = LEAVING
    elif spec.get("unschedulable"):
        ailment = CORDONED
    elif any(taint.means_starting for taint in taints):
        ailment, may_be_starting = "is still starting", True
    elif not is_ready(status):
        ailment, may_be_starting = "is not ready", not supplies

    has_gpus = bool(
        supplies
        or installed
        or hami
        or unknown
        or (model_label and model_of(labels.get(model_label, "")))
        or is_labelled_as_gpu_node(labels)
        or any(hardware.is_sign_of_gpus(key, value) for key, value in labels.items())
        or any(hardware.is_gpu_taint(taint.key, taint.value, site_resources) for taint in taints)
    )
    if ailment or not has_gpus:
        trouble = ailment if has_gpus else None
    elif labels.get("nvidia.com/gpu.product", "").endswith("-MIG-INVALID"):
        trouble, supplies = "has a MIG layout that the device plugin rejects (MIG-INVALID)", ()
    elif supplies:
        trouble = None
    elif installed:
        trouble = "has no healthy GPU"
    else:
        only = f"only GPU resources that are not known here ({', '.join(unknown)})"
        trouble, may_be_starting = f"advertises {only if unknown else 'no GPU'}", True
    node = Node(name, labels, taints, allocatable, supplies, has_gpus, trouble, may_be_starting, ailment)
    return replace(node, provider=_text(spec.get("providerID")).partition(":")[0], unknown_resources=unknown)


def is_ready(status: Mapping[str, Any]) -> bool:
    """A node without conditions counts as ready, because a hand-written list of nodes may omit them."""
    return "conditions" not in status or any(
        condition.get("type") == "Ready" and _text(condition.get("status")).lower() == "true"
        for condition in status["conditions"] or ()
    )


def is_labelled_as_gpu_node(labels: Mapping[str, str]) -> bool:
    return labels.get(GPU_PRESENT_LABEL) == "true" or any(key in labels for key in GPU_NODE_LABELS)


def _text(value: object) -> str:
    """Hand-edited YAML has numbers and booleans where Kubernetes has strings."""
    if isinstance(value, bool):
        return str(value).lower()
    return "" if value is None else sys.intern(str(value))
