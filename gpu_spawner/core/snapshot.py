"""The cluster as one decision sees it, and the room left on each node."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Literal

from gpu_spawner.core.nodes import Node
from gpu_spawner.core.pods import Demand, Pod, Priority
from gpu_spawner.core.policy import Pool
from gpu_spawner.core.pools import planned_nodes
from gpu_spawner.core.quantity import Amounts
from gpu_spawner.core.usage import Usage

Coverage = Literal["all", "some", "none"]
"""How many of the cluster's pods are counted. With `some`, what looks full is full, but not the reverse."""
Holds = frozenset[tuple[str, str]]
"""Each node, with its resource, that could serve a request which waits in line."""


@dataclass(frozen=True)
class Snapshot:
    """A view, not a copy: use it before the next `await`."""

    nodes: Sequence[Node] | None
    """None if Nodes cannot be read."""
    usage: Usage = field(default_factory=Usage)
    claims: Sequence[Demand] = ()
    priorities: Mapping[str, Priority] = field(default_factory=dict)
    coverage: Coverage = "all"
    pools: Sequence[Pool] = ()
    line: Sequence[Holds] = ()
    """Those who came earlier."""

    @property
    def is_readable(self) -> bool:
        return self.nodes is not None or bool(self.pools)

    @cached_property
    def running_nodes(self) -> list[Node]:
        return [node for node in self.nodes or () if node.has_gpus]

    @cached_property
    def gpu_nodes(self) -> list[Node]:
        """With those that pools can start. A pool with no bound has just one more than its claims take."""
        nodes, claimed = list(self.running_nodes), self._claimed
        for pool, planned in zip(self.pools, self._planned, strict=True):
            taken = sum(claimed.has(node.name) for node in planned)
            nodes += planned if pool.max_nodes is not None else planned[: taken + 1]
        return nodes

    @cached_property
    def models(self) -> frozenset[str]:
        """Those on hidden nodes too, so that a word's meaning does not change when a node is cordoned."""
        return frozenset(supply.gpu.model for node in self.gpu_nodes for supply in node.supplies)

    @cached_property
    def awaited(self) -> Holds:
        return frozenset().union(*self.line)

    def priority_of(self, demand: Demand) -> Priority:
        return self.priorities.get(demand.priority_class, Priority())

    def room(self, node: Node, resource: str, demand: Demand) -> int:
        """At most how much of a resource this pod could get on the node; exact with full coverage."""
        if (node.name, resource) in self.awaited:
            return 0
        return self._room(node, resource, self.priority_of(demand), self._claimed)

    def lacking(self, node: Node, requests: Amounts, demand: Demand) -> list[str]:
        return [name for name, amount in requests.items() if amount > self.room(node, name, demand)]

    def _room(self, node: Node, resource: str, priority: Priority, claimed: Usage) -> int:
        room = node.capacity(resource)
        if self.coverage != "none":
            room -= self.usage.held(node.name, resource, priority) + claimed.held(
                node.name, resource, priority
            )
        return max(room, 0)  # allocatable can shrink under running pods

    @cached_property
    def _planned(self) -> list[list[Node]]:
        enough = len(self.claims) + 1
        return [
            list(islice(planned_nodes(pool, number, self.running_nodes), pool.max_nodes or enough))
            for number, pool in enumerate(self.pools)
        ]

    @cached_property
    def _claimed(self) -> Usage:
        """Each claim, counted on the first node that fits it. The scheduler may choose another."""
        claimed = Usage()
        planned = [node for nodes in self._planned for node in nodes]
        for claim in self.claims:
            priority = self.priority_of(claim)
            for node in (*claim.by_preference(self.running_nodes), *planned):
                fits = (n <= self._room(node, name, priority, claimed) for name, n in claim.requests.items())
                if not node.trouble and all(fits) and claim.may_run_on(node):
                    claimed.add(Pod(node.name, claim.priority_class, priority, claim.requests, None, None))
                    break
        return claimed
