"""What a cluster's GPU Operator is set to now."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gpu_spawner.core.documents import InputError, parse_documents
from gpu_spawner.core.sharing.manifests import DEFAULT_NAME, DEFAULT_NAMESPACE, KEYS_ANNOTATION
from gpu_spawner.core.sharing.nodes import PluginNode

Object = Mapping[str, Any]


class PolicySettings(NamedTuple):
    """Empty for what is not set. The Operator restarts the plugin on every node when any of them changes."""

    config_map: str
    default: str
    mig_strategy: str


SETTING_PATHS = ("devicePlugin.config.name", "devicePlugin.config.default", "mig.strategy")


@dataclass(frozen=True, slots=True)
class Installation:
    policy: Object
    name: str
    namespace: str
    config_map: Object | None
    layouts_map: Object | None
    """The MIG manager's ConfigMap, where the ClusterPolicy names one."""
    nodes: Sequence[PluginNode]
    pods: Sequence[Object]

    @property
    def settings(self) -> PolicySettings:
        return PolicySettings(*(dig(self.policy, f"spec.{path}") or "" for path in SETTING_PATHS))

    @property
    def data(self) -> Mapping[str, str]:
        return dig(self.config_map, "data") or {}

    @property
    def our_keys(self) -> frozenset[str]:
        listed = (dig(self.config_map, "metadata.annotations") or {}).get(KEYS_ANNOTATION, "")
        return frozenset(filter(None, listed.split(",")))

    @property
    def layouts(self) -> list[str] | None:
        text = (dig(self.layouts_map, "data") or {}).get("config.yaml", "")
        found = dig(read_embedded(text), "mig-configs")
        return list(map(str, found)) if isinstance(found, Mapping) and found else None


def dig(item: object, path: str) -> Any:
    for key in path.split("."):
        item = item.get(key) if isinstance(item, Mapping) else None
    return item


def read_embedded(text: str) -> object:
    """A ConfigMap's value. Others' values need not be YAML."""
    try:
        return next(iter(parse_documents(text)), None)
    except InputError:
        return text


def digest(text: str) -> str:
    """The same for texts that mean the same, however kubectl or Helm laid them out."""

    def ordered(value: object) -> object:
        if isinstance(value, Mapping):
            return sorted((str(key), repr(ordered(item))) for key, item in value.items())
        return list(map(ordered, value)) if isinstance(value, list) else value

    return hashlib.sha256(repr(ordered(read_embedded(text))).encode()).hexdigest()[:16]


def active_policy(policies: Sequence[Object]) -> Object:
    """The Operator obeys one, and marks the others."""
    active = [policy for policy in policies if dig(policy, "status.state") != "ignored"]
    if not active:
        raise InputError(
            "the cluster has no ClusterPolicy, and --apply needs NVIDIA's GPU Operator. With the device "
            "plugin's own chart, leave out --apply and give the printed ConfigMap to it as config.name."
        )
    policy = min(active, key=lambda each: (each["metadata"]["creationTimestamp"], each["metadata"]["name"]))
    if dig(policy, "spec.devicePlugin.enabled") is False:
        raise InputError(
            "the ClusterPolicy has devicePlugin.enabled: false, so nothing would read the ConfigMap"
        )
    return policy


def locate(policy: Object, name: str | None, namespace: str | None) -> tuple[str, str]:
    """The ConfigMap's name and namespace. The Operator reads just one, and from its own namespace."""
    in_use, home = dig(policy, "spec.devicePlugin.config.name"), dig(policy, "status.namespace")
    if name and in_use and name != in_use:
        raise InputError(
            f"the ClusterPolicy uses the ConfigMap {in_use}, and nodes may depend on its keys. "
            "Leave out --name to add the entries to that one."
        )
    if namespace and home and namespace != home:
        raise InputError(
            f"the GPU Operator reads its ConfigMap from the namespace {home}: leave out --namespace"
        )
    return name or in_use or DEFAULT_NAME, namespace or home or DEFAULT_NAMESPACE
