"""Makes an admin's own `gpu_config` work in the demo, and keeps it from reaching anything real."""

from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from gpu_spawner.cluster.pods import Priority
from gpu_spawner.config.policy import Pool
from gpu_spawner.config.schema import GpuConfig
from gpu_spawner.k8s.tree import text_at
from gpu_spawner.sandbox.api import Api, ApiError, Object
from gpu_spawner.sandbox.autoscaler import NodeGroup
from gpu_spawner.sandbox.copies import priority_class
from gpu_spawner.sandbox.objects import node

_STARTUP_SECONDS = 20
# These need an image, a volume, a namespace, a scheduler or a hub that only the real cluster has.
_OVERRIDES_LEFT_OUT = (
    *("cmd", "args", "volumes", "volume_mounts", "storage_pvc_ensure"),
    *("namespace", "scheduler_name", "hub_connect_url"),
)


def for_demo(document: dict[Any, Any]) -> tuple[dict[Any, Any], list[str]]:
    """Returns a valid `gpu_config` without what the demo cannot follow, and the names of those keys."""
    left_out: list[str] = []

    def tidy(section: Any, place: str, unwanted: Collection[str] = ()) -> dict[Any, Any]:
        """A section's keys may be written in any case."""
        keys = {str(key).strip().lower(): value for key, value in (section or {}).items()}
        left_out.extend(f"{place}{key}" for key in unwanted if keys.pop(key, None) is not None)
        return keys

    def with_override(section: Any, place: str, unwanted: Collection[str] = ()) -> dict[Any, Any]:
        keys = tidy(section, place, unwanted)
        return keys | {"override": tidy(keys.get("override"), f"{place}override.", _OVERRIDES_LEFT_OUT)}

    config = tidy(document, "", ["ledger_url"])
    config["pod"] = with_override(config.get("pod"), "pod.", ["scheduler"])
    models = (config.get("models") or {}).items()
    config["models"] = {name: with_override(model, f"models.{name}.") for name, model in models}
    return config, left_out


class OwnConfig:
    def __init__(self, api: Api, path: Path) -> None:
        """`path` is the file that the hub reads."""
        self._api, self._path = api, path
        self.node_groups: list[NodeGroup] = []

    def apply(self, document: dict[Any, Any], config: GpuConfig) -> list[str]:
        """Returns the keys that are left out."""
        for item in _classes_named_in(config):
            with suppress(ApiError):  # It exists. Or its name is bad, which a start of a server then reports.
                self._api.create(item)
        for group in map(_node_group, config.pools, range(len(config.pools))):
            if group not in self.node_groups:
                self.node_groups.append(group)
        kept, left_out = for_demo(document)
        self._path.write_text(yaml.safe_dump(kept, sort_keys=False))
        return left_out


def _classes_named_in(config: GpuConfig) -> Iterator[Object]:
    overrides = config.overrides(config.models)
    keys = ("runtimeClassName", "runtime_class_name")
    runtimes = [text_at(each, "extra_pod_config", key) for each in overrides for key in keys]
    for name in filter(None, (config.pod.runtime_class, *runtimes)):
        metadata = {"name": name}
        yield {
            "apiVersion": "node.k8s.io/v1",
            "kind": "RuntimeClass",
            "metadata": metadata,
            "handler": "demo",
        }
    for name in filter(None, (text_at(each, "priority_class_name") for each in overrides)):
        yield priority_class(name, Priority())


def _node_group(pool: Pool, number: int) -> NodeGroup:
    product = "-".join(pool.model.split()) + "-SHARED" * pool.is_shared
    labels = {"nvidia.com/gpu.product": product} if pool.resource.startswith("nvidia.com/") else {}
    resources = {"cpu": 96, "memory": "768Gi", pool.resource: pool.per_node}
    template = node(f"pool-{number}", resources, labels, map(str, pool.node_taints))
    most = 100 if pool.max_nodes is None else pool.max_nodes
    return NodeGroup(template, pool.node_selector, most, min(pool.startup, _STARTUP_SECONDS))
