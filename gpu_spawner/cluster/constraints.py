"""What restricts a pod's placement besides its manifest: RuntimeClasses, LimitRanges and volumes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from gpu_spawner.cluster.pods import Demand, read_demand
from gpu_spawner.k8s.selectors import REQUIRED, Requirement, Term
from gpu_spawner.k8s.tree import Object, get

_DEFAULTED = ("cpu", "memory", "ephemeral-storage")
_ZONE_LABEL = "topology.kubernetes.io/zone"

ClaimKey = tuple[str, str]
"""A PersistentVolumeClaim's namespace and name."""


@dataclass(frozen=True, slots=True)
class RuntimeClass:
    overhead: Mapping[str, str]
    node_selector: Mapping[str, str]
    tolerations: tuple[Object, ...]


def read_runtime_class(manifest: Object) -> tuple[str, RuntimeClass]:
    return manifest["metadata"]["name"], RuntimeClass(
        get(manifest, "overhead", "podFixed") or {},
        get(manifest, "scheduling", "nodeSelector") or {},
        tuple(get(manifest, "scheduling", "tolerations") or ()),
    )


def read_limit_range(manifest: Object) -> tuple[str, dict[str, str]]:
    """Returns a LimitRange's namespace and its defaults for a container, with keys such as `limits.cpu`.

    Reading two fields is enough, because the API server fills them in from the others.
    """
    limits = (each for each in get(manifest, "spec", "limits") or () if each.get("type") == "Container")
    return manifest["metadata"]["namespace"], {
        f"{side}.{name}": amount
        for each in limits
        for side, key in (("requests", "defaultRequest"), ("limits", "default"))
        for name, amount in (each.get(key) or {}).items()
        if name in _DEFAULTED
    }


def read_volume_claim(manifest: Object) -> tuple[ClaimKey, str] | None:
    """Returns a PersistentVolumeClaim's key and the name of its volume, or None if it is not bound yet."""
    metadata, volume = manifest["metadata"], get(manifest, "spec", "volumeName")
    return ((metadata["namespace"], metadata["name"]), volume) if volume else None


def read_volume(manifest: Object) -> tuple[str, tuple[Term, ...]]:
    """Returns a PersistentVolume's name and its node affinity terms. A node must match one, if it has any."""
    terms = get(manifest, "spec", "nodeAffinity", "required", "nodeSelectorTerms") or ()
    found = tuple(map(Term.from_manifest, terms))
    # Older volumes have a zone label instead. On a regional disk it lists zones separated by `__`.
    if not found and (zones := get(manifest, "metadata", "labels", _ZONE_LABEL)):
        found = (Term((Requirement(_ZONE_LABEL, "In", tuple(zones.split("__"))),)),)
    return manifest["metadata"]["name"], found


@dataclass(frozen=True, eq=False)
class Constraints:
    """The cluster's constraints. An object that the hub could not read is missing, and restricts no pod."""

    runtime_classes: Mapping[str, RuntimeClass] = field(default_factory=dict)
    defaults: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """The default requests and limits of a container in each namespace."""
    volumes: Mapping[ClaimKey, tuple[Term, ...]] = field(default_factory=dict)
    is_complete: bool = False

    def demand_of(self, pod: Object, namespace: str, runtime_class: str | None = None) -> Demand:
        """Returns the pod's demand as the scheduler will see it, after the API server has added defaults."""
        spec = dict(pod["spec"])
        if defaults := self.defaults.get(namespace):
            for part in ("containers", "initContainers"):
                spec[part] = [_with_defaults(container, defaults) for container in spec.get(part) or ()]
        if found := self.runtime_classes.get(runtime_class or spec.get("runtimeClassName") or ""):
            spec["overhead"] = found.overhead
            spec["nodeSelector"] = {**found.node_selector, **(spec.get("nodeSelector") or {})}
            spec["tolerations"] = [*(spec.get("tolerations") or ()), *found.tolerations]
        volumes = (self.volumes.get((namespace, name)) for name in _claim_names(spec))
        return replace(read_demand(spec), volumes=tuple(filter(None, volumes)))

    def knows_all_of(self, pod: Object, namespace: str) -> bool:
        """Whether `demand_of` covers everything that could keep this pod off a node."""
        spec = pod["spec"]
        ports = (port for container in spec["containers"] for port in container.get("ports") or ())
        return (
            self.is_complete
            and all((namespace, name) in self.volumes for name in _claim_names(spec))
            and not any(get(spec, "affinity", kind, REQUIRED) for kind in ("podAffinity", "podAntiAffinity"))
            and not (
                spec.get("topologySpreadConstraints") or spec.get("resourceClaims") or spec.get("nodeName")
            )
            and not any(port.get("hostPort") for port in ports)
        )


def _claim_names(spec: Mapping[str, Any]) -> Iterator[str]:
    return filter(
        None, (get(each, "persistentVolumeClaim", "claimName") for each in spec.get("volumes") or ())
    )


def _with_defaults(container: Object, defaults: Mapping[str, str]) -> Object:
    resources = container.get("resources") or {}
    # Kubernetes copies a limit to a missing request before it applies a LimitRange.
    missing = {
        name: amount
        for name in _DEFAULTED
        if (amount := defaults.get(f"requests.{name}")) and name not in (resources.get("limits") or {})
    }
    return {**container, "resources": {**resources, "requests": missing | (resources.get("requests") or {})}}
