"""The second way to write a grant: a ResourceClaim, in place of an extended resource."""

import hashlib
from collections.abc import Mapping
from typing import Any

from gpu_spawner.core import hardware
from gpu_spawner.core.dra import API
from gpu_spawner.core.grant import DRA_CLAIM, GPU_LABEL, Grant

Manifest = dict[str, Any]


def needs_claim(grant: Grant) -> bool:
    return hardware.is_dra_resource(grant.resource) and not grant.is_sites_own


def claim_source(grant: Grant, claim_id: str | None) -> dict[str, str]:
    """For `spec.resourceClaims`. One pod has a claim of its own; a workload's pods share a template."""
    if claim_id:
        return {"name": DRA_CLAIM, "resourceClaimName": f"gpu-spawner-{claim_id}"}
    digest = hashlib.sha256(repr(_spec(grant)).encode()).hexdigest()[:10]
    return {"name": DRA_CLAIM, "resourceClaimTemplateName": f"gpu-spawner-{digest}"}


def claim_for(grant: Grant, claim_id: str, pod: Mapping[str, Any] | None) -> Manifest:
    """Create it after its pod. It then goes with the pod, and no crash can leave it behind."""
    metadata: Manifest = {
        "name": claim_source(grant, claim_id)["resourceClaimName"],
        "labels": {GPU_LABEL: "true"},
    }
    if pod:
        owner = {key: pod["metadata"][key] for key in ("name", "uid")}
        metadata["ownerReferences"] = [{"apiVersion": "v1", "kind": "Pod", "controller": True, **owner}]
    return {"apiVersion": "/".join(API), "kind": "ResourceClaim", "metadata": metadata, "spec": _spec(grant)}


def template_for(grant: Grant) -> Manifest:
    """Named after its content, because a template cannot be changed."""
    return {
        "apiVersion": "/".join(API),
        "kind": "ResourceClaimTemplate",
        "metadata": {"name": claim_source(grant, None)["resourceClaimTemplateName"]},
        "spec": {"metadata": {"labels": {GPU_LABEL: "true"}}, "spec": _spec(grant)},
    }


def _spec(grant: Grant) -> Manifest:
    assert grant.gpu
    wanted = {
        "deviceClassName": grant.resource.partition("/")[0],
        "count": grant.count,
        "selectors": [{"cel": {"expression": grant.gpu.selector}}],
    }
    return {"devices": {"requests": [{"name": "gpu", "exactly": wanted}]}}
