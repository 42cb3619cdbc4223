"""What will be left on each node at each time to come, as servers end and as slots begin."""

import heapq
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from math import inf
from typing import NamedTuple

from gpu_spawner.cluster.pods import Demand
from gpu_spawner.cluster.room import Place, Places, Room

_WEEK = 7 * 24 * 3600

_Opening = tuple[float, float]
"""From when, and until when, a pod would fit on a node."""


class Span(NamedTuple):
    """How long a pod needs its room for."""

    seconds: float = inf
    before_booking: float = inf
    """If a booking cuts the time short, this many seconds will do."""
    enough_until: float = inf
    """Room until this time will do, whatever comes after it."""


class Slot(NamedTuple):
    """Room that is taken for a time, or with `is_freed`, that a server gives back."""

    place: Place
    start: float
    end: float = inf
    is_freed: bool = False


class Timetable:
    """It starts from what `room` has left now. Each slot has a key, by which it can be taken out again."""

    def __init__(self, room: Room, now: float) -> None:
        self.room, self.now = room, now
        self.slots: dict[Hashable, Slot] = {}
        self.booking_starts: set[float] = set()
        self.freeing: set[str] = set()
        """Only on these nodes can more be left later than is left now."""
        self.horizon = inf
        """After this time, the weeks of a booking that only repeat earlier ones have no slots."""
        self.repeats_until: Callable[[Place], float] = lambda place: 0
        self._changes: dict[str, dict[float, dict[str, int]]] = {}
        """By node and time, how much of each resource comes free."""
        self._uncounted: dict[str, list[Slot]] = {}
        """Most nodes of a large cluster are never looked at. Their slots are counted only if they are."""
        self._taken: dict[str, set[Hashable]] = {}
        self._openings: dict[str, dict[int, tuple[Demand, list[_Opening]]]] = {}
        self._bounds: dict[Places, dict[str, float]] = {}
        self._rankings: dict[tuple[Places, Span], list[tuple[float, str]]] = {}

    def put(self, key: Hashable, slot: Slot) -> None:
        if key in self.slots:
            self.remove(key)
        self.slots[key], node = slot, slot.place.node.name
        self._uncounted.setdefault(node, []).append(slot)
        if slot.is_freed or slot.start <= self.now:
            self.freeing.add(node)
        if not slot.is_freed:
            self._taken.setdefault(node, set()).add(key)
        self.touch(node, slot.is_freed)

    def remove(self, key: Hashable) -> Slot | None:
        if slot := self.slots.pop(key, None):
            self._count(slot, -1)
            self._taken.get(slot.place.node.name, set()).discard(key)
            self.touch(slot.place.node.name)
        return slot

    def touch(self, node: str, has_more: bool = True) -> None:
        """Call it when what `room` has left on a node has changed."""
        self._openings.pop(node, None)
        if not (has_more and self._rankings):
            return
        for places, bounds in self._bounds.items():
            if node in places.preferences:
                bounds[node] = self.now
        for (places, _), ranking in self._rankings.items():
            if node in places.preferences:
                heapq.heappush(ranking, (self.now, node))

    def taken_on(self, node: str) -> set[Hashable]:
        """The keys of the slots that take room on a node."""
        return self._taken.get(node, set())

    def least(self, place: Place, start: float, end: float) -> int:
        """The fewest GPUs that are left in a place during a time."""
        left = least = self.room.on(place.node, place.resource, place.demand.priority_class)
        for time, change in sorted(self._changes_of(place.node.name).items()):
            if time > start and time >= end:
                break
            left += change.get(place.resource, 0)
            least = left if time <= start else min(least, left)
        return least

    def slot_in(self, place: Place, span: Span, not_before: float = 0) -> Slot | None:
        """The earliest slot in one place."""
        for opens, closes in self._openings_of(place):
            start = max(opens, not_before)
            # It would meet weeks that have no slots, without having fitted around a whole week that has.
            if self.horizon - min(_WEEK, span.seconds) < start:
                start = max(start, self.repeats_until(place))
            end = min(closes, start + span.seconds)
            is_enough = start < span.enough_until <= closes or (
                closes in self.booking_starts and closes - start >= span.before_booking
            )
            if start < closes and (closes >= start + span.seconds or is_enough):
                return Slot(place, start, end)
        return None

    def closes_at(self, place: Place) -> float:
        """Until when a pod that starts now can stay. It is now, if the pod does not fit."""
        opens, closes = next(iter(self._openings_of(place)), (inf, inf))
        return closes if opens <= self.now else self.now

    def slot_now(self, places: Places, span: Span) -> Slot | None:
        """The best slot that starts now. One that is not cut short comes first, and then the fullest node."""
        if not ((best := self.room.best(places)) and self.room.fits(best)):
            return None
        if self.closes_at(best) >= self.now + span.seconds:
            return Slot(best, self.now, self.now + span.seconds)
        slots = (self.slot_in(place, span) for place in self.room.fitting(places))
        now = (slot for slot in slots if slot and slot.start <= self.now)
        return max(now, key=lambda slot: slot.end, default=None)

    def earliest(self, places: Places, span: Span) -> Slot | None:
        if (places, span) not in self._rankings:
            bounds = self._bounds[places] = self._bounds.get(places) or self._bounds_of(places)
            self._rankings[places, span] = sorted((time, node) for node, time in bounds.items())
        # No entry is later than its node's true time. So the first one that turns out exact is the earliest.
        ranking = self._rankings[places, span]
        while ranking:
            bound, node = ranking[0]
            slots = (self.slot_in(place, span) for place in places.on(node))
            if not (slot := min(filter(None, slots), key=lambda each: each.start, default=None)):
                heapq.heappop(ranking)
            elif slot.start <= bound:
                return slot
            else:
                heapq.heapreplace(ranking, (slot.start, node))
        return None

    def out_of_reach(self, until: float) -> list[Place]:
        """What is left now, but not to a pod that stays until then. Keep it before that pod is judged."""
        places = []
        for node, keys in self._taken.items():
            slots = (self.slots[key] for key in keys)
            if not (slot := next((s for s in slots if s.start < until or s.start <= self.now), None)):
                continue
            change: Counter[str] = Counter()
            worst: Counter[str] = Counter()
            for time, amounts in sorted(self._changes_of(node).items()):
                if time <= self.now or time < until:
                    change.update(amounts)
                    worst |= -change
            places.append(slot.place.taking(dict(worst)))
        return places

    def _changes_of(self, node: str) -> dict[float, dict[str, int]]:
        for slot in self._uncounted.pop(node, ()):
            self._count(slot, 1)
        return self._changes.get(node, {})

    def _count(self, slot: Slot, times: int) -> None:
        changes = self._changes.setdefault(slot.place.node.name, {})
        sign = times if slot.is_freed else -times
        for time, factor in ((max(self.now, slot.start), sign), (slot.end, -sign)):
            if time < inf:
                change = changes.setdefault(time, {})
                for resource, amount in slot.place.demand.requests.items():
                    change[resource] = change.get(resource, 0) + factor * amount
                if not any(change.values()):
                    del changes[time]

    def _bounds_of(self, places: Places) -> dict[str, float]:
        """For each node, the first time at which it has enough GPUs, whatever else it lacks."""
        bounds: dict[str, float] = {}
        for place in places:
            node, resource = place.node.name, place.resource
            lack = place.count - self.room.on(place.node, resource, place.demand.priority_class)
            freed = [(time, each.get(resource, 0)) for time, each in self._changes.get(node, {}).items()]
            freed += (
                (s.start, s.place.demand.requests.get(resource, 0)) for s in self._uncounted.get(node, ())
            )
            for time, count in sorted([(self.now, 0), *freed]):
                if (lack := lack - max(0, count)) <= 0:
                    bounds[node] = min(time, bounds.get(node, inf))
                    break
        return bounds

    def _openings_of(self, place: Place) -> list[_Opening]:
        known = self._openings.setdefault(place.node.name, {})
        if (key := id(place.demand)) not in known:
            known[key] = place.demand, list(self._scan(place))  # The demand is kept, so its id is not reused.
        return known[key][1]

    def _scan(self, place: Place) -> Iterator[_Opening]:
        node, demand = place.node, place.demand
        spare = {
            resource: self.room.on(node, resource, demand.priority_class) - amount
            for resource, amount in demand.requests.items()
            if amount
        }
        changes, opens = self._changes_of(node.name), None
        for time in sorted({self.now, *changes}):
            for resource, amount in changes.get(time, {}).items():
                if resource in spare:
                    spare[resource] += amount
            if min(spare.values(), default=0) >= 0:
                opens = time if opens is None else opens
            elif opens is not None:
                yield opens, time
                opens = None
        if opens is not None:
            yield opens, inf
