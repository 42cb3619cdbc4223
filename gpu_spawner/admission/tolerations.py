"""Edits to a pod spec's tolerations, in place."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from gpu_spawner.cluster.nodes import Node
from gpu_spawner.config.schema import GpuConfig
from gpu_spawner.k8s.taints import Toleration


def tolerate(spec: dict[str, Any], tolerations: Iterable[Toleration]) -> None:
    own = spec.get("tolerations") or []
    present = set(map(Toleration.from_manifest, own))
    spec["tolerations"] = own + [item.to_manifest() for item in tolerations if item not in present]


def close_reservations(
    spec: dict[str, Any], apart_from: Collection[str], config: GpuConfig, nodes: Sequence[Node] | None
) -> None:
    if others := [each.toleration for each in config.tainted_reservations if each.name not in apart_from]:
        withdraw(spec, lambda toleration: any(map(toleration.overlaps, others)), nodes)


def withdraw(
    spec: dict[str, Any], is_unwanted: Callable[[Toleration], bool], nodes: Sequence[Node] | None
) -> None:
    """Remove the unwanted tolerations. A broad one is replaced by one for each other taint that it covers."""

    def must_go(toleration: Toleration) -> bool:
        # A toleration of every taint stays if no nodes are known, or the pod might have nowhere to run.
        return is_unwanted(toleration) if toleration.key else nodes is not None

    own = spec.get("tolerations") or []
    dropped = [item for item in map(Toleration.from_manifest, own) if must_go(item)]
    if not dropped:
        return
    spec["tolerations"] = [item for item in own if Toleration.from_manifest(item) not in dropped]
    taints = {taint for node in nodes or () for taint in node.taints if not taint.is_lifecycle}
    narrowed = (
        Toleration.of(taint)
        for taint in sorted(taints, key=str)
        if any(toleration.tolerates(taint) for toleration in dropped)
    )
    tolerate(spec, [toleration for toleration in narrowed if not is_unwanted(toleration)])
