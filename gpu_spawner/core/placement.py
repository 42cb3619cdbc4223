"""Edits to a finished pod manifest. Each returns a new manifest, and doing one twice changes nothing more."""

import copy
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from gpu_spawner.core import hardware
from gpu_spawner.core.config import GpuConfig
from gpu_spawner.core.dra_claims import claim_source, needs_claim
from gpu_spawner.core.grant import CLAIM_ANNOTATION, DRA_CLAIM, GPU_LABEL, GRANT_ANNOTATION, Grant
from gpu_spawner.core.nodes import (
    GPU_NODE_LABELS,
    GPU_PRESENT_LABEL,
    HOSTNAME_LABEL,
    Node,
    is_labelled_as_gpu_node,
)
from gpu_spawner.core.pods import container_requests, requests_of
from gpu_spawner.core.selectors import PREFERRED, REQUIRED, Pin, Requirement, preferred_terms, required_terms
from gpu_spawner.core.taints import Toleration
from gpu_spawner.core.tolerations import close_reservations, tolerate, withdraw

Manifest = dict[str, Any]

_VISIBLE_DEVICES = "NVIDIA_VISIBLE_DEVICES"
# Left alone, TensorFlow and JAX take nearly all of a card's memory at start, and the neighbours get none.
_SHARED_ENVIRONMENT = {"TF_FORCE_GPU_ALLOW_GROWTH": "true", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
SHM_VOLUME = "gpu-spawner-shm"
_NO_GPU_LABELS = [
    Requirement(GPU_PRESENT_LABEL, "NotIn", ("true",)),
    *(Requirement(key, "DoesNotExist") for key in GPU_NODE_LABELS),
]
_MOST_NAMED = 100


def own_gpu_resource(pod: Manifest, config: GpuConfig) -> str | None:
    """The GPU resource that the site's pod asks for by itself."""
    return next(
        (name for name in requests_of(pod["spec"]) if hardware.is_gpu_resource(name, config.resources)), None
    )


def may_use_unmanaged_gpu(pod: Manifest) -> bool:
    """Whether the pod seems to get a GPU in a way of the site's own, which a CPU pod's edits would break."""
    annotations = pod.get("metadata", {}).get("annotations") or {}
    return bool(
        pod["spec"].get("resourceClaims")
        or annotations.keys() & {"gpu-fraction", "gpu-memory"}  # the KAI scheduler's
        or any(map(hardware.may_be_gpu_resource, requests_of(pod["spec"])))
    )


def withdraw_own_request(pod: Manifest, config: GpuConfig, site_wide: Collection[Requirement]) -> Manifest:
    """Make way for the user's choice: drop a profile's GPUs, and the labels that it chose their model by."""
    pod = copy.deepcopy(pod)
    spec = pod["spec"]

    def withdrawn(key: str, operator: str, values: Iterable[object]) -> bool:
        requirement = Requirement(key, operator, tuple(map(str, values)))
        return (
            operator == "In"
            and requirement not in site_wide
            and hardware.selects_gpu(key, requirement.values)
        )

    if own_gpu_resource(pod, config):
        for key, value in list((spec.get("nodeSelector") or {}).items()):
            if withdrawn(key, "In", [value]):
                del spec["nodeSelector"][key]
        for term in required_terms(spec):
            if expressions := term.get("matchExpressions"):
                expressions[:] = [
                    e for e in expressions if not withdrawn(e["key"], e["operator"], e.get("values") or ())
                ]
                if not expressions and not term.get("matchFields"):  # now any node will do
                    del _node_affinity(spec)[REQUIRED]
                    break
    _drop_gpu_resources(spec, config)
    return pod


def place_on_gpu(
    pod: Manifest, grant: Grant, config: GpuConfig, claim_id: str, nodes: Sequence[Node] | None = None
) -> Manifest:
    """A pod that is about to be created: with its claim, and in its queue."""
    pod = apply_grant(pod, grant, config, nodes, "notebook", claim_id)
    metadata = pod["metadata"]
    metadata["annotations"][CLAIM_ANNOTATION] = claim_id
    if scheduler := config.pod.scheduler:
        metadata["labels"] |= scheduler.labels(grant.queue, f"gpu-{claim_id}")
        pod["spec"] |= {"schedulerName": scheduler.scheduler_name} if scheduler.scheduler_name else {}
    return pod


def apply_grant(
    pod: Manifest,
    grant: Grant,
    config: GpuConfig,
    nodes: Sequence[Node] | None,
    receiver: str,
    claim_id: str | None = None,
) -> Manifest:
    """The GPU goes to the container named `receiver`, or else to the first. No `claim_id`: a template."""
    pod = copy.deepcopy(pod)
    spec = pod["spec"]
    if not grant.is_sites_own:
        _drop_gpu_resources(spec, config)
        server = next((c for c in spec["containers"] if c.get("name") == receiver), spec["containers"][0])
        resources = _part(server, "resources")
        if needs_claim(grant):
            spec["resourceClaims"] = [*(spec.get("resourceClaims") or ()), claim_source(grant, claim_id)]
            resources["claims"] = [*(resources.get("claims") or ()), {"name": DRA_CLAIM}]
            _set_environment(server, grant.environment)
        else:
            for side in ("limits", "requests"):
                _part(resources, side)[grant.resource] = str(grant.count)
    if grant.pins:
        _require(spec, grant.pins)
    _prefer(spec, [[requirement] for requirement in grant.preferred])
    close_reservations(spec, grant.reservations, config, nodes)
    tolerate(spec, grant.tolerations)
    if config.pod.runtime_class:
        spec["runtimeClassName"] = config.pod.runtime_class

    for container in _containers(spec):
        requests = +container_requests(container)
        if any(hardware.is_gpu_resource(name, config.resources) for name in requests):
            # A value in the pod would override the device plugin's, and hide the GPU or expose everyone's.
            shared = _SHARED_ENVIRONMENT if grant.shared else {}
            _set_environment(container, {_VISIBLE_DEVICES: None, **shared, **grant.environment})
            _mount_shm(spec, container, config.pod.shm_size)
        else:
            _set_environment(container, {_VISIBLE_DEVICES: "void"})

    metadata = _part(pod, "metadata")
    _part(metadata, "labels")[GPU_LABEL] = "true"
    _part(metadata, "annotations")[GRANT_ANNOTATION] = grant.annotation
    return pod


def place_on_cpu(pod: Manifest, config: GpuConfig, nodes: Sequence[Node] | None) -> Manifest:
    """`nodes` is whatever is known now, which may be nothing: it only refines the edits."""
    pod = copy.deepcopy(pod)
    spec = pod["spec"]
    # Even an amount of 0 makes Kubernetes' ExtendedResourceToleration add the GPU toleration.
    _drop_gpu_resources(spec, config)
    for container in _containers(spec):
        # CUDA images set `all`, which shows every GPU of the node to a pod that asked for none.
        _set_environment(container, {_VISIBLE_DEVICES: "void"})
    if config.reservations or not config.keep_cpu_tolerations:
        withdraw(spec, partial(_is_not_for_cpu_pods, config), nodes)
    _prefer(spec, [_NO_GPU_LABELS + _not_on_unlabelled(nodes or ())])
    return pod


def _is_not_for_cpu_pods(config: GpuConfig, toleration: Toleration) -> bool:
    return any(toleration.overlaps(each.toleration) for each in config.reservations) or (
        not config.keep_cpu_tolerations
        and (
            hardware.tolerates_gpu_taint(toleration, config.resources)
            or any(map(toleration.overlaps, config.tolerations))
        )
    )


def _part(parent: Manifest, key: str) -> Manifest:
    if not parent.get(key):
        parent[key] = {}
    part: Manifest = parent[key]
    return part


def _containers(spec: Manifest) -> list[Manifest]:
    return [*spec["containers"], *(spec.get("initContainers") or ())]


def _node_affinity(spec: Manifest) -> Manifest:
    return _part(_part(spec, "affinity"), "nodeAffinity")


def _drop_gpu_resources(spec: Manifest, config: GpuConfig) -> None:
    _drop_claim(spec, "resourceClaims")
    for container in _containers(spec):
        _drop_claim(container.get("resources") or {}, "claims")
        for side in ("limits", "requests"):
            amounts = (container.get("resources") or {}).get(side) or {}
            for name in [name for name in amounts if hardware.is_gpu_resource(name, config.resources)]:
                del amounts[name]


def _drop_claim(parent: Manifest, key: str) -> None:
    claims = parent.get(key) or []
    if (others := [claim for claim in claims if claim.get("name") != DRA_CLAIM]) != claims:
        parent[key] = others
        if not others:
            del parent[key]


def _set_environment(container: Manifest, values: Mapping[str, str | None]) -> None:
    """Ours go first, so that the site's own variables can refer to them. None removes one."""
    ours = [{"name": name, "value": value} for name, value in values.items() if value is not None]
    container["env"] = ours + [item for item in container.get("env") or () if item["name"] not in values]


def _require(spec: Manifest, pins: Sequence[Pin]) -> None:
    """Terms are alternatives, so narrowing means adding a pin to each of the site's terms."""
    alternatives = [[requirement.to_manifest() for requirement in pin] for pin in pins]
    site_terms = required_terms(spec)
    terms = []
    for term in site_terms or [{}]:
        own = term.get("matchExpressions") or []
        matches_nothing = site_terms and not own and not term.get("matchFields")
        if matches_nothing or any(all(item in own for item in pin) for pin in alternatives):
            terms.append(term)
        else:
            terms += [copy.deepcopy({**term, "matchExpressions": own + pin}) for pin in alternatives]
    _node_affinity(spec)[REQUIRED] = {"nodeSelectorTerms": terms}


def _prefer(spec: Manifest, preferences: Iterable[list[Requirement]]) -> None:
    """Add these in place of our preference for nodes without GPUs, and keep the site's preferences."""
    marks = [requirement.to_manifest() for requirement in _NO_GPU_LABELS]
    before = preferred_terms(spec)
    terms = [
        term
        for term in before
        if ((term.get("preference") or {}).get("matchExpressions") or [])[: len(marks)] != marks
    ]
    for requirements in preferences:
        term = {"weight": 100, "preference": {"matchExpressions": [r.to_manifest() for r in requirements]}}
        terms += [] if term in terms else [term]
    if terms != before:
        _node_affinity(spec)[PREFERRED] = terms


def _not_on_unlabelled(nodes: Iterable[Node]) -> list[Requirement]:
    """Tell GPU nodes that have no GPU label by their instance type, or failing that by their host name."""
    found: dict[str, set[str]] = {}
    for node in nodes:
        if node.has_gpus and not is_labelled_as_gpu_node(node.labels):
            key = hardware.INSTANCE_TYPE_LABELS[0]
            # Never a host name in a cloud: Karpenter starts no machine for a pod whose affinity has one.
            if node.labels.get(key) in (None, "k3s", "rke2"):
                key = HOSTNAME_LABEL
            if key in node.labels:
                found.setdefault(key, set()).add(node.labels[key])
    return [Requirement(key, "NotIn", tuple(sorted(found[key])[:_MOST_NAMED])) for key in sorted(found)]


def _is_shm(mount: Manifest) -> bool:
    return bool(mount.get("mountPath", "").rstrip("/") == "/dev/shm")


def _mount_shm(spec: Manifest, container: Manifest, size: str | None) -> None:
    """The runtime's own 64 MiB is too little for PyTorch's data loaders and for NCCL."""
    mounts, volumes = container.get("volumeMounts") or [], spec.get("volumes") or []
    others = [mount for mount in mounts if not _is_shm(mount)]
    sites = {mount["name"] for mount in mounts if _is_shm(mount)}
    if not size and any(
        volume["name"] in sites and (volume.get("emptyDir") or {}).get("medium") == "Memory"
        for volume in volumes
    ):
        return
    memory = {"medium": "Memory", "sizeLimit": size} if size else {"medium": "Memory"}
    container["volumeMounts"] = [*others, {"name": SHM_VOLUME, "mountPath": "/dev/shm"}]
    spec["volumes"] = [volume for volume in volumes if volume["name"] != SHM_VOLUME]
    spec["volumes"].append({"name": SHM_VOLUME, "emptyDir": memory})
