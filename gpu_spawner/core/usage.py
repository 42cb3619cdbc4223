"""What pods hold on each node, and the priorities that decide whether they keep it."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from gpu_spawner.core.pods import Pod, Priority


class Usage:
    """Running totals of what pods hold on each node, by priority. One pod's change costs one update."""

    def __init__(self, pods: Iterable[Pod] = ()) -> None:
        self._totals: dict[str, dict[int, Counter[str]]] = {}
        for pod in pods:
            self.add(pod)

    def add(self, pod: Pod) -> None:
        if pod.node:
            by_priority = self._totals.setdefault(pod.node, {})
            by_priority.setdefault(pod.priority.value, Counter()).update(pod.requests)

    def remove(self, pod: Pod) -> None:
        if pod.node:
            by_priority = self._totals[pod.node]
            by_priority[pod.priority.value].subtract(pod.requests)
            if not by_priority[pod.priority.value]["pods"]:
                del by_priority[pod.priority.value]
            if not by_priority:
                del self._totals[pod.node]

    def has(self, node: str) -> bool:
        return node in self._totals

    def held(self, node: str, resource: str, against: Priority) -> int:
        """Leaves out pods that a new pod of priority `against` would preempt."""
        by_priority = self._totals.get(node, {})
        return sum(totals[resource] for value, totals in by_priority.items() if against.yields_to(value))


@dataclass(frozen=True, slots=True)
class PriorityClass:
    name: str
    priority: Priority
    is_default: bool


def read_priority_class(manifest: Mapping[str, Any]) -> PriorityClass:
    priority = Priority(int(manifest["value"]), manifest.get("preemptionPolicy") != "Never")
    return PriorityClass(manifest["metadata"]["name"], priority, bool(manifest.get("globalDefault")))


def priorities_of(classes: Iterable[PriorityClass]) -> dict[str, Priority]:
    """By class name. A pod that names no class, "", gets the cluster's default."""
    priorities = {}
    for item in sorted(classes, key=lambda item: -item.priority.value):  # of two defaults, the lower wins
        priorities[item.name] = item.priority
        if item.is_default:
            priorities[""] = item.priority
    return priorities
