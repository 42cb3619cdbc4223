"""What is left on each node, and the one ranking of the nodes on which a GPU pod could run.

The ranking decides where a pod is steered, where a pod that has no node yet is expected to land, and where
GPUs are kept for a server that waits.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from gpu_spawner.cluster.nodes import Node
from gpu_spawner.cluster.pods import Demand, Pod, Priority
from gpu_spawner.cluster.usage import Usage
from gpu_spawner.gpus.hardware import is_dra_resource
from gpu_spawner.k8s.quantity import Amounts

_Group = tuple[str, str]
"""A GPU resource, and the name of a priority class."""
_Rank = tuple[int, float, tuple[int, ...], float, str, _Group]


@dataclass(frozen=True, slots=True)
class Place:
    """A node on which a pod could run, and what the pod would take there."""

    node: Node
    resource: str
    demand: Demand
    """Its requests include the GPUs."""
    is_shared: bool
    is_reserved: bool = False

    @property
    def count(self) -> int:
        return self.demand.requests[self.resource]

    def given_back(self) -> "Place":
        """Keeping this frees the room that this place takes."""
        return self.taking({resource: -amount for resource, amount in self.demand.requests.items()})

    def beyond(self, own: "Place | None") -> "Place":
        """What the pod needs apart from the room that the pod which it replaces will leave."""
        if not own or own.node.name != self.node.name:
            return self
        has = own.demand.requests
        return self.taking({key: max(0, n - has.get(key, 0)) for key, n in self.demand.requests.items()})

    def taking(self, requests: Amounts) -> "Place":
        return replace(self, demand=replace(self.demand, requests=requests))


class Places:
    """All the places for one pod, arranged so that they can be ranked quickly and often."""

    def __init__(self, places: Iterable[Place] = ()) -> None:
        self.groups: dict[_Group, dict[str, Place]] = {}
        self.capacities: dict[_Group, dict[str, int]] = {}
        self.preferences: dict[str, tuple[int, ...]] = {}
        for place in places:
            node, group = place.node, (place.resource, place.demand.priority_class)
            self.groups.setdefault(group, {})[node.name] = place
            self.capacities.setdefault(group, {})[node.name] = node.capacity(place.resource)
            score = place.demand.score(node)
            self.preferences[node.name] = bool(node.planned_by), not place.is_reserved, -score

    def __iter__(self) -> Iterator[Place]:
        return (place for group in self.groups.values() for place in group.values())

    def on(self, node: str) -> list[Place]:
        return [group[node] for group in self.groups.values() if node in group]

    def __len__(self) -> int:
        """The number of nodes."""
        return len(self.preferences)


def places_on(node: Node, demand: Demand) -> Iterator[Place]:
    """Yields a place for each of the node's kinds of GPU that can serve a pod's own requests."""
    for supply in node.supplies:
        served = replace(demand, requests=supply.as_served(demand.requests)) if supply.alias else demand
        if served.requests.get(supply.gpu.resource):
            yield Place(node, supply.gpu.resource, served, supply.gpu.sharing is not None)


class Room:
    """Starts from what the cluster's pods hold. Then room is promised to pods, and kept for the line."""

    def __init__(self, usage: Usage, priorities: Mapping[str, Priority]) -> None:
        self.kept_nodes: set[str] = set()
        self._usage, self._priorities = usage, priorities
        self._promised = Usage()
        self._kept: defaultdict[str, dict[str, int]] = defaultdict(dict)
        self._tables: dict[_Group, list[Mapping[str, int]]] = {}
        self._rankings: dict[Places, list[_Rank]] = {}
        self.summaries: dict[object, tuple[int, int]] = {}
        """For callers to cache what they work out from this room. It is emptied when the room changes."""

    def promise(self, place: Place) -> None:
        demand, name = place.demand, place.node.name
        priority = self._priorities.get(demand.priority_class, Priority())
        self._promised.add(Pod(name, demand.priority_class, priority, demand.requests, None, None))
        self._tables.clear()
        self._rank_again(name)

    def keep(self, place: Place) -> None:
        """Keeps what the pod needs, even if not all of it is free yet. No priority gets past the line."""
        name = place.node.name
        self.kept_nodes.add(name)
        for resource, amount in place.demand.requests.items():
            self._kept[resource][name] = self._kept[resource].get(name, 0) + amount
        self._rank_again(name)

    @contextmanager
    def keeping(self, places: Sequence[Place]) -> Iterator[None]:
        """Keeps these places only for a while."""
        new_nodes = {place.node.name for place in places} - self.kept_nodes
        for place in places:
            self.keep(place)
        try:
            yield
        finally:
            for place in places:
                self.keep(place.given_back())
            self.kept_nodes -= new_nodes

    def is_spoken_for(self, node: Node) -> bool:
        return node.name in self.kept_nodes or self._promised.has(node.name)

    def on(self, node: Node, resource: str, priority_class: str) -> int:
        """What is left of a resource. It is negative if more is held or kept than the node has."""
        left = node.capacity(resource)
        for held in self._held(resource, priority_class):
            left -= held.get(node.name, 0)
        return left

    def on_each(self, capacities: Mapping[str, int], resource: str, priority_class: str) -> Mapping[str, int]:
        """Does what `on` does for many nodes at once, and leaves out those that have nothing left."""
        left = capacities
        for held in filter(None, self._held(resource, priority_class)):
            left = {name: rest for name, n in left.items() if (rest := n - held.get(name, 0)) > 0}
        return left

    def fits(self, place: Place) -> bool:
        demand = place.demand
        return all(
            amount <= max(0, self.on(place.node, resource, demand.priority_class))
            for resource, amount in demand.requests.items()
        )

    def fitting(self, places: Places) -> list[Place]:
        """Returns every place that fits, best first."""
        ranks = sorted(
            _rank(places, group, name, left)
            for group, capacities in places.capacities.items()
            for name, left in self.on_each(capacities, *group).items()
            if self.fits(places.groups[group][name])
        )
        return [places.groups[group][name] for *_, name, group in ranks]

    def best(self, places: Places) -> Place | None:
        """Returns the place that fits best or, if none fits, that is closest to fitting.

        It is None if none of them has a single GPU left.
        """
        if places not in self._rankings:
            self._rankings[places] = [
                _rank(places, group, name, left)
                for group, capacities in places.capacities.items()
                for name, left in self.on_each(capacities, *group).items()
                if left > 0
            ]
            heapq.heapify(self._rankings[places])
        # No entry ranks its place too low. So the first one that turns out to be exact is the best.
        ranking = self._rankings[places]
        while ranking:
            name, group = ranking[0][-2:]
            place = places.groups[group][name]
            if (left := self.on(place.node, *group)) <= 0:
                heapq.heappop(ranking)
            elif (exact := _rank(places, group, name, left, self._lack(place))) <= ranking[0]:
                return place
            else:
                heapq.heapreplace(ranking, exact)
        return None

    def next_best(self, places: Places, count: int, apart_from: Node) -> list[Place]:
        """Returns the best places on so many other nodes. Unlike `best`, it looks at each node every time."""
        ranks = sorted(
            _rank(places, group, name, left, self._lack(places.groups[group][name]))
            for group, capacities in places.capacities.items()
            for name, left in self.on_each(capacities, *group).items()
            if left > 0 and name != apart_from.name
        )
        by_node: dict[str, Place] = {}
        for *_, name, group in ranks:
            by_node.setdefault(name, places.groups[group][name])
        return list(by_node.values())[:count]

    def _rank_again(self, name: str) -> None:
        """A node that has just become fuller may now be a better fit."""
        self.summaries.clear()
        for places, ranking in self._rankings.items():
            for group, by_node in places.groups.items():
                if name in by_node and (left := self.on(by_node[name].node, *group)) > 0:
                    heapq.heappush(ranking, _rank(places, group, name, left))

    def _lack(self, place: Place) -> float:
        """How short the node is of the pod's CPU, memory and the like, as the largest missing fraction."""
        demand = place.demand
        fractions = (
            1 - max(0, self.on(place.node, resource, demand.priority_class)) / amount
            for resource, amount in demand.requests.items()
            if amount and resource != place.resource
        )
        return max(0, *fractions, 0)

    def _held(self, resource: str, priority_class: str) -> list[Mapping[str, int]]:
        """Tables of amounts by node, without what a new pod of this priority class would preempt."""
        if (group := (resource, priority_class)) not in self._tables:
            priority = self._priorities.get(priority_class, Priority())
            if is_dra_resource(resource):  # The scheduler does not preempt pods for a DRA device.
                priority = Priority(preempts=False)
            held = self._usage.tables(resource, priority) + self._promised.tables(resource, priority)
            self._tables[group] = [self._kept[resource], *held]  # first, as it may be negative
        return self._tables[group]


def _rank(places: Places, group: _Group, name: str, left: int, lack: float = 0) -> _Rank:
    """Lowest is best.

    Whole GPUs and slices go to the fullest node, which leaves empty nodes for large requests and lets an
    autoscaler remove them. Shares go to the running node whose cards are least crowded.
    """
    place = places.groups[group][name]
    is_spread = place.is_shared and not place.node.planned_by
    fit = -left / places.capacities[group][name] if is_spread else left
    return max(0, place.count - left), lack, places.preferences[name], fit, name, group
