"""The cluster as one decision sees it, and the room left on each node."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from gpu_spawner.core.nodes import Node
from gpu_spawner.core.pods import Demand, Pod, Priority
from gpu_spawner.core.quantity import Amounts

Coverage = Literal["all", "some", "none"]
"""How many of the cluster's pods are counted. With `some`, what looks full is full, but not the reverse."""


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


@dataclass(frozen=True)
class Snapshot:
    """A view, not a copy: use it before the next `await`."""

    nodes: Sequence[Node] | None
    """None if Nodes cannot be read."""
    usage: Usage = field(default_factory=Usage)
    claims: Sequence[Demand] = ()
    priorities: Mapping[str, Priority] = field(default_factory=dict)
    coverage: Coverage = "all"

    @cached_property
    def gpu_nodes(self) -> list[Node]:
        return [node for node in self.nodes or () if node.has_gpus]

    @cached_property
    def models(self) -> frozenset[str]:
        """Those on hidden nodes too, so that a word's meaning does not change when a node is cordoned."""
        return frozenset(supply.gpu.model for node in self.gpu_nodes for supply in node.supplies)

    def priority_of(self, demand: Demand) -> Priority:
        return self.priorities.get(demand.priority_class, Priority())

    def room(self, node: Node, resource: str, demand: Demand) -> int:
        """At most how much of a resource this pod could get on the node; exact with full coverage."""
        return self._room(node, resource, self.priority_of(demand), self._claimed)

    def lacking(self, node: Node, requests: Amounts, demand: Demand) -> list[str]:
        return [name for name, amount in requests.items() if amount > self.room(node, name, demand)]

    def _room(self, node: Node, resource: str, priority: Priority, claimed: Usage) -> int:
        room = node.allocatable.get(resource, 0)
        if self.coverage != "none":
            room -= self.usage.held(node.name, resource, priority) + claimed.held(
                node.name, resource, priority
            )
        return max(room, 0)  # allocatable can shrink under running pods

    @cached_property
    def _claimed(self) -> Usage:
        """Each claim, counted on the first node that fits it. The scheduler may choose another."""
        claimed = Usage()
        for claim in self.claims:
            priority = self.priority_of(claim)
            for node in self.gpu_nodes:
                fits = (n <= self._room(node, name, priority, claimed) for name, n in claim.requests.items())
                if not node.trouble and all(fits) and claim.may_run_on(node):
                    claimed.add(Pod(node.name, claim.priority_class, priority, claim.requests, None, None))
                    break
        return claimed
