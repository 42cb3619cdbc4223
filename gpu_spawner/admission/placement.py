"""Edits a finished pod manifest. Each public edit returns a copy, and repeating it changes nothing."""

import copy
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from gpu_spawner.admission.cpu_affinity import is_off_gpu_nodes, off_gpu_nodes
from gpu_spawner.admission.dra_claims import claim_source, needs_claim
from gpu_spawner.admission.grant import Grant
from gpu_spawner.admission.kueue import rule_out_other_flavors, uses_kueue
from gpu_spawner.admission.steering import steer
from gpu_spawner.admission.tolerations import close_reservations, tolerate, withdraw
from gpu_spawner.cluster.annotations import CLAIM_ANNOTATION, DRA_CLAIM, GPU_LABEL, GRANT_ANNOTATION
from gpu_spawner.cluster.nodes import Node
from gpu_spawner.cluster.pods import Demand, container_requests, requests_of
from gpu_spawner.config.schema import GpuConfig
from gpu_spawner.gpus import hardware
from gpu_spawner.k8s.selectors import (
    PREFERRED,
    REQUIRED,
    Pin,
    Requirement,
    Term,
    preferred_terms,
    required_terms,
)
from gpu_spawner.k8s.taints import Toleration

Manifest = dict[str, Any]

_VISIBLE_DEVICES = "NVIDIA_VISIBLE_DEVICES"
# Left alone, TensorFlow and JAX take nearly all of a card's memory at start, and the neighbours get none.
_SHARED_ENVIRONMENT = {"TF_FORCE_GPU_ALLOW_GROWTH": "true", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
SHM_VOLUME = "gpu-spawner-shm"


def own_gpu_resource(pod: Manifest, config: GpuConfig) -> str | None:
    """The GPU resource that the site's pod asks for by itself."""
    return next(
        (name for name in requests_of(pod["spec"]) if hardware.is_gpu_resource(name, config.resources)), None
    )


def withdraw_own_request(
    pod: Manifest,
    config: GpuConfig,
    kept: Collection[Requirement],
    for_cpu: bool = False,
    had_gpu: bool | None = None,
) -> Manifest:
    """Remove a profile's GPUs and the requirements that chose their model, so that the user's choice counts.

    Requirements in `kept` stay. So do those on the driver, which the image needs, unless `for_cpu` is set.
    `had_gpu` says whether the profile asked for a GPU, where the pod's resources no longer show that.
    """
    pod = copy.deepcopy(pod)
    spec = pod["spec"]

    def withdrawn(key: str, operator: str, values: Iterable[object]) -> bool:
        requirement = Requirement(key, operator, tuple(map(str, values)))
        return requirement not in kept and (_needs_gpu_node if for_cpu else _chooses_model)(
            requirement, config
        )

    if own_gpu_resource(pod, config) if had_gpu is None else had_gpu:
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


def without_conflicts(
    own: Demand,
    fixed: Collection[Requirement],
    config: GpuConfig,
    is_served: Callable[[set[Requirement]], bool],
) -> set[Requirement]:
    """The requirements for `withdraw_own_request` to keep: `fixed`, and those that `is_served` accepts."""
    kept, choosing = set(fixed), model_choices(own, config)
    if choosing <= kept or is_served(kept | choosing):
        return kept | choosing
    for key in sorted({each.key for each in choosing - kept}):
        if is_served(more := kept | {each for each in choosing if each.key == key}):
            kept = more
    return kept


def model_choices(own: Demand, config: GpuConfig) -> set[Requirement]:
    """Those of a pod's requirements that choose the model of its GPU."""
    return {each for each in own.requirements if _chooses_model(each, config)}


def _needs_gpu_node(requirement: Requirement, config: GpuConfig) -> bool:
    is_positive = requirement.operator not in ("NotIn", "DoesNotExist")
    return is_positive and hardware.selects_gpu(requirement.key, requirement.values, config.model_label)


def _chooses_model(requirement: Requirement, config: GpuConfig) -> bool:
    is_choice = requirement.operator == "In" and not hardware.describes_driver(requirement.key)
    return is_choice and _needs_gpu_node(requirement, config)


def place_on_gpu(
    pod: Manifest, grant: Grant, config: GpuConfig, claim_id: str, nodes: Sequence[Node] | None = None
) -> Manifest:
    """Apply a grant to a server's pod, and add the id of its claim and the labels of its queue."""
    pod = apply_grant(pod, grant, config, nodes, "notebook", claim_id)
    metadata = pod["metadata"]
    metadata["annotations"][CLAIM_ANNOTATION] = claim_id
    if scheduler := config.pod.scheduler:
        metadata["labels"] |= scheduler.labels(grant.queue, f"gpu-{claim_id}")
        pod["spec"] |= {"schedulerName": scheduler.scheduler_name} if scheduler.scheduler_name else {}
    if uses_kueue(config):
        rule_out_other_flavors(pod["spec"], grant, config, nodes)
    return pod


def apply_grant(
    pod: Manifest,
    grant: Grant,
    config: GpuConfig,
    nodes: Sequence[Node] | None,
    receiver: str,
    claim_id: str | None = None,
) -> Manifest:
    """Give the GPU to the container named `receiver`, or else to the first one.

    Without a `claim_id`, the pod is a workload's template, from which many pods may be made.
    """
    pod = copy.deepcopy(pod)
    spec = pod["spec"]
    if not grant.is_sites_own:
        _drop_gpu_resources(spec, config)
        server = next((c for c in spec["containers"] if c.get("name") == receiver), spec["containers"][0])
        resources = _part(server, "resources")
        if needs_claim(grant):
            source = claim_source(grant, claim_id, uses_kueue(config))
            spec["resourceClaims"] = [*(spec.get("resourceClaims") or ()), source]
            resources["claims"] = [*(resources.get("claims") or ()), {"name": DRA_CLAIM}]
            _set_environment(server, grant.environment)
        else:
            for side in ("limits", "requests"):
                _part(resources, side)[grant.resource] = str(grant.count)
    if grant.pins:
        _require(spec, grant.pins)
    _drop_cpu_preference(spec)
    _prefer(spec, [[requirement] for requirement in grant.preferred])
    steer(spec, grant)
    if grant.gpu and grant.gpu.needs_host_ipc and config.pod.allow_host_ipc:
        spec["hostIPC"] = True
    close_reservations(spec, grant.reservations, config, nodes)
    tolerate(spec, grant.tolerations)
    if config.pod.runtime_class:
        spec["runtimeClassName"] = config.pod.runtime_class

    for container in _containers(spec):
        requests = +container_requests(container)
        if any(hardware.is_gpu_resource(name, config.resources) for name in requests):
            # NVIDIA_VISIBLE_DEVICES in the pod would override the device plugin's choice of GPUs.
            shared = _SHARED_ENVIRONMENT if grant.shared else {}
            _set_environment(container, {_VISIBLE_DEVICES: None, **shared, **grant.environment})
            # MPS reaches its daemon through the /dev/shm that the device plugin or the node provides.
            if grant.gpu and grant.gpu.is_mps:
                container["volumeMounts"] = [m for m in container.get("volumeMounts") or () if not _is_shm(m)]
            elif not grant.may_be_mps:
                _mount_shm(spec, container, config.pod.shm_size)
        else:
            _set_environment(container, {_VISIBLE_DEVICES: "void"})

    metadata = _part(pod, "metadata")
    _part(metadata, "labels")[GPU_LABEL] = "true"
    _part(metadata, "annotations")[GRANT_ANNOTATION] = grant.annotation
    return pod


def place_on_cpu(pod: Manifest, config: GpuConfig, nodes: Sequence[Node] | None) -> Manifest:
    """Keep a pod away from GPUs. `nodes` only refines the edits, and is None if the nodes are not known."""
    pod = copy.deepcopy(pod)
    spec = pod["spec"]
    # Even an amount of 0 makes Kubernetes' ExtendedResourceToleration add the GPU toleration.
    _drop_gpu_resources(spec, config)
    for container in _containers(spec):
        # CUDA images set this variable to `all`, which shows every GPU to a pod that asked for none.
        _set_environment(container, {_VISIBLE_DEVICES: "void"})
    if config.tainted_reservations or not config.keep_cpu_tolerations:
        withdraw(spec, partial(_is_not_for_cpu_pods, config), nodes)
    if requirements := off_gpu_nodes(nodes or ()):
        _prefer(spec, [requirements])
    return pod


def off_reserved_nodes(pod: Manifest, config: GpuConfig, apart_from: Collection[str] = ()) -> Manifest:
    """Keep a pod off the nodes that other reservations name by `node_selector`, as a taint would."""
    pod = copy.deepcopy(pod)
    if all(pins := tuple(config.outside_reservations(apart_from))):
        _require(pod["spec"], pins)
    return pod


def _is_not_for_cpu_pods(config: GpuConfig, toleration: Toleration) -> bool:
    return any(toleration.overlaps(each.toleration) for each in config.tainted_reservations) or (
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
    """A value of None removes a variable. The others go first, so that the site's can refer to them."""
    ours = [{"name": name, "value": value} for name, value in values.items() if value is not None]
    container["env"] = ours + [item for item in container.get("env") or () if item["name"] not in values]


def _require(spec: Manifest, pins: Sequence[Pin]) -> None:
    """Add each pin to each of the site's terms, because a node has to match only one term."""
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
    for requirements in preferences:
        term = {"weight": 100, "preference": {"matchExpressions": [r.to_manifest() for r in requirements]}}
        if term not in (terms := preferred_terms(spec)):
            _node_affinity(spec)[PREFERRED] = [*terms, term]


def _drop_cpu_preference(spec: Manifest) -> None:
    """Remove what `place_on_cpu` preferred, since a subclass may give the pod a GPU afterwards."""
    terms = preferred_terms(spec)
    kept = [t for t in terms if not is_off_gpu_nodes(Term.from_manifest(t.get("preference") or {}).labels)]
    if kept != terms:
        _node_affinity(spec)[PREFERRED] = kept


def _is_shm(mount: Manifest) -> bool:
    return bool(mount.get("mountPath", "").rstrip("/") == "/dev/shm")


def _mount_shm(spec: Manifest, container: Manifest, size: str | None) -> None:
    """Mount a larger /dev/shm. The runtime's 64 MiB is too little for PyTorch's data loaders and NCCL."""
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
