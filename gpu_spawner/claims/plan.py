"""The plan: a timetable with the servers' ends, the bookings, and a slot for each waiter that can have one.

A slot is a promise. It moves only to an earlier time, unless its node is lost or an admin steps in. Nothing
may start that would still be running in a slot's room, and anything else may, which is called backfilling.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from math import inf

from gpu_spawner.claims.bookings import Booking, Calendar, Occurrence, Stock, horizon
from gpu_spawner.claims.claim import Claim, ServerKey
from gpu_spawner.claims.counts import Claims, running_places
from gpu_spawner.claims.durations import end_of, with_turnover
from gpu_spawner.claims.timetable import Slot, Span, Timetable
from gpu_spawner.cluster.nodes import Node
from gpu_spawner.cluster.room import Place, Places, places_on
from gpu_spawner.cluster.snapshot import Snapshot
from gpu_spawner.config.schema import GpuConfig

SOON_SECONDS = 1
"""A pod that is stopping, or whose time is up, is expected to have gone by then."""
_MOST_SWAPS = 16
"""How often one plan tries to move later waiters out of an earlier one's way."""


def has_slots(claims: Claims, calendar: Calendar, now: float) -> bool:
    """Whether anything is promised or booked. If not, what is free now is free for good."""
    return bool(calendar.occurrences(now)) or any(claim.starts_on for claim in claims.values())


def needs_plan(claims: Claims, calendar: Calendar, now: float) -> bool:
    return has_slots(claims, calendar, now) or any(
        claim.end or (claim.lease and (claim.lease.seconds or claim.lease.latest_end))
        for claim in claims.values()
    )


class Plan:
    """A waiter's slot has its claim's id as key, and the room that a server gives back has `("end", id)`."""

    def __init__(
        self, claims: Claims, snapshot: Snapshot, config: GpuConfig, calendar: Calendar, now: float
    ) -> None:
        """`snapshot` counts the claims that have been granted."""
        self.snapshot, self._config, self._calendar, self.now = snapshot, config, calendar, now
        self.table = Timetable(snapshot.left, now)
        self.occurrences = calendar.occurrences(now)
        self.shortfall: Counter[Occurrence] = Counter()
        """How many of its GPUs each occurrence cannot be sure of."""
        self._booked: dict[Booking, list[Hashable]] = {}
        self._holders: dict[str, tuple[Claim, Place]] = {}
        self._undecided = {c.id: c for c in claims.values() if c.standing and c.starts_on}
        self._claims, self._swaps = claims, 0
        self.table.booking_starts = {each.start for each in self.occurrences}
        self.table.horizon, self.table.repeats_until = horizon(now), self._repeats_until
        for claim in claims.values():
            if claim.demand and (claim.lease or self.occurrences or claim.state == "stopping"):
                self._add_holder(claim)
        waiters = sorted(self._undecided.values(), key=lambda c: (c.state != "held", c.starts_by))
        self._restore(waiters)
        self.book_again()
        if self.shortfall and (waiters := [claim for claim in waiters if claim.state != "held"]):
            for claim in waiters:  # A booking comes before a promise.
                self.table.remove(claim.id)
            self.book_again()
            self._restore(waiters)

    def stock(self, booking: Booking) -> Stock:
        return self._stocks[booking]

    def members_in(self, occurrence: Occurrence) -> list[tuple[Claim, int]]:
        """The members' claims that use the booked GPUs during an occurrence, and how many each uses."""
        booking, start = occurrence.booking, max(occurrence.start, self.now)
        keys, used, found = self.stock(booking).keys, Counter[str](), []
        members = (each for each in self._holders.values() if not booking.groups.isdisjoint(each[0].groups))
        for claim, place in sorted(members, key=lambda each: -self._free_at(each[0])):
            if (
                (place.node.name, place.resource) in keys
                and claim.state != "stopping"
                and self._free_at(claim) > start
            ):
                count = min(place.count, booking.per_user - used[claim.user])
                used[claim.user] += count
                found.append((claim, count))
        return found

    def sure_for(self, occurrence: Occurrence, server: ServerKey) -> int:
        """How many of the booked GPUs are sure to be left at the start for this server and other waiters."""
        used = sum(count for claim, count in self.members_in(occurrence) if claim.key != server)
        return occurrence.booking.count - self.shortfall[occurrence] - used

    def in_the_way(self, occurrence: Occurrence) -> list[Claim]:
        """The servers that will still have such GPUs at its start, apart from those of its members."""
        keys, start = self.stock(occurrence.booking).keys, max(occurrence.start, self.now + SOON_SECONDS)
        members = {claim.id for claim, count in self.members_in(occurrence) if count}
        return [
            claim
            for claim, place in self._holders.values()
            if (place.node.name, place.resource) in keys
            if claim.id not in members and self._free_at(claim) > start
        ]

    @contextmanager
    def without(self, keys: Iterable[Hashable]) -> Iterator[None]:
        """Takes these slots out for a while."""
        slots = {key: slot for key in list(keys) if (slot := self.table.remove(key))}
        try:
            yield
        finally:
            for key, slot in slots.items():
                self.table.put(key, slot)

    def keep(self, places: Sequence[Place]) -> None:
        """Keeps room for good, and leaves the slots as they are."""
        for place in places:
            self.table.room.keep(place)
            self.table.touch(place.node.name)
        self.snapshot = replace(self.snapshot, kept=[*self.snapshot.kept, *places])

    def slots_of(self, bookings: Iterable[Booking]) -> list[Hashable]:
        return [key for booking in bookings for key in self._booked.get(booking, ())]

    def booking_at(self, time: float, place: Place) -> Booking | None:
        """The booking that begins, or goes on, in a place at this time."""
        key = place.node.name, place.resource
        during = (each.booking for each in self.occurrences if each.start <= time < each.end)
        return next((booking for booking in during if key in self.stock(booking).keys), None)

    def begin(self, claim: Claim) -> Slot | None:
        """Takes out the slot of the claim that is decided next, so that it is not in its own way."""
        self._undecided.pop(claim.id, None)
        return self.table.remove(claim.id)

    def start(self, claim: Claim) -> None:
        """Counts a claim that has just been granted."""
        self.begin(claim)
        self._add_holder(claim)
        self.book_again()

    def hold(self, claim: Claim, slot: Slot) -> None:
        """A change of GPU goes on using the room of its server, which therefore does not come free."""
        own = self._own_places.get(claim.key)
        self.table.put(claim.id, slot._replace(place=slot.place.beyond(own)))
        if self.occurrences:
            self._holders[claim.id] = claim, slot.place
        if own and own.node.name == slot.place.node.name:
            for key in self.ends_of(claim.key):
                end = self.table.slots[key]
                self.table.put(key, end._replace(start=max(end.start, slot.end)))

    def ends_of(self, server: ServerKey) -> list[Hashable]:
        keys = (("end", claim.id) for claim, _ in self._holders.values() if claim.key == server)
        return [key for key in keys if key in self.table.slots]

    def swap(self, places: Places, span: Span, before: float) -> Slot | None:
        """Finds a slot before this time by moving later waiters' slots, none of which may get later.

        Without it, the GPU of a server that ends early would go to whoever had been promised that very GPU,
        and not to the first in line.
        """
        table = self.table
        if self._swaps >= _MOST_SWAPS or not (place := table.room.best(places)):
            return None
        if not (later := [key for key in table.taken_on(place.node.name) if key in self._undecided]):
            return None
        with self.without(key for key in later if self._undecided[str(key)].state != "held"):
            slot = table.slot_in(place, span)
        if not slot or slot.start >= before:
            return None
        self._swaps += 1
        clashing = (key for key in later if _overlap(table.slots[key], slot))
        order = sorted(map(str, clashing), key=lambda key: (self._undecided[key].joined_at, key))
        old = {key: table.slots[key] for key in order if self._undecided[key].state != "held"}
        for key in old:
            table.remove(key)
        table.put("swap", slot)
        is_kept = all(self._move(key, was) for key, was in old.items())
        table.remove("swap")
        for key, was in () if is_kept else old.items():
            table.put(key, was)
        return slot if is_kept else None

    def _move(self, key: str, was: Slot) -> bool:
        standing = self._undecided[key].standing
        assert standing
        slot = self.table.earliest(standing.places, standing.span)
        if not slot or slot.start > was.start:
            return False
        self.table.put(key, slot)
        return True

    def _repeats_until(self, place: Place) -> float:
        key = place.node.name, place.resource
        weekly = (each for each, stock in self._stocks.items() if len(each.times) > 1 and key in stock.keys)
        return max((each.times[-1][1] for each in weekly), default=0)

    @cached_property
    def _stocks(self) -> dict[Booking, Stock]:
        bookings = {each.booking for each in self.occurrences}
        return {each: self._calendar.stock(each, self.snapshot, self._config) for each in bookings}

    @cached_property
    def _own_places(self) -> dict[ServerKey, Place]:
        changing = {claim.key for claim in self._claims.values() if claim.is_change and not claim.has_spawn}
        return running_places(self.snapshot, [c for c in self._claims.values() if c.key in changing])

    def _free_at(self, claim: Claim) -> float:
        if claim.state == "stopping":
            return self.now + SOON_SECONDS
        if claim.state == "held":
            return slot.end if (slot := self.table.slots.get(claim.id)) else 0
        at = end.at if (end := end_of(claim, self.now)) else inf
        if not claim.end and (lease := claim.lease) and lease.seconds:
            latest = lease.latest_end.at if lease.latest_end else inf
            at = min(latest, max(at, claim.moved_at + with_turnover(lease.seconds)))
        return at if at > self.now else self.now + SOON_SECONDS

    def _add_holder(self, claim: Claim) -> None:
        assert claim.demand
        if claim.state == "stopping" and claim.id not in self.snapshot.counted:
            return
        nodes = self.snapshot.fleet.by_name
        node = nodes.get(claim.node or "") or self._startable.get(claim.node or "")
        if place := next(places_on(node, claim.demand), None) if node else None:
            self._holders[claim.id] = claim, place
            if (at := self._free_at(claim)) < inf:
                self.table.put(("end", claim.id), Slot(place, at, is_freed=True))

    @cached_property
    def _startable(self) -> dict[str, Node]:
        return {node.name: node for node in self.snapshot.startable_nodes}

    def _restore(self, waiters: Iterable[Claim]) -> None:
        """In the order of their times, so that a server that is slow to stop delays each by no more."""
        for claim in waiters:
            assert claim.standing
            standing, time = claim.standing, claim.starts_by or 0
            places = standing.want.places if claim.state == "held" else standing.places
            if claim.state == "held":
                for place in places.on(claim.starts_on or "")[:1]:
                    self.hold(claim, Slot(place, self.now, max(standing.held_through, self.now)))
                continue
            slots = (
                self.table.slot_in(place, standing.span, time) for place in places.on(claim.starts_on or "")
            )
            if slot := min(filter(None, slots), key=lambda each: each.start, default=None):
                cut = standing.span.enough_until  # The booking that cuts it short has no slot yet.
                self.table.put(claim.id, slot._replace(end=cut) if slot.start < cut < slot.end else slot)

    def book_again(self) -> None:
        """Sets GPUs aside for the bookings. Which ones may change with each grant.

        Of two that overlap, the earlier may pick the only GPU that stays free long enough for the later. So
        if any lacks GPUs, they pick again with the last to end first, and the better result is kept.
        """
        self._book(self.occurrences)
        lack = self.shortfall.total()
        if any(_overlap(one, other) for one in self.shortfall for other in self.occurrences if one != other):
            self._book(sorted(self.occurrences, key=lambda each: -each.end))
            if self.shortfall.total() >= lack:
                self._book(self.occurrences)

    def _book(self, order: list[Occurrence]) -> None:
        for key in self.slots_of(self._booked):
            self.table.remove(key)
        self._booked, self.shortfall = {}, Counter()
        counted_for: defaultdict[str, list[Occurrence]] = defaultdict(list)
        # One that can use only some nodes chooses before one that can use more.
        for occurrence in sorted(order, key=lambda each: len(self.stock(each.booking).keys)):
            if self.stock(occurrence.booking).is_endless:
                continue
            count = occurrence.booking.count
            for claim, units in self.members_in(occurrence):
                # A server counts for only one booking at a time.
                is_counted = any(_overlap(occurrence, other) for other in counted_for[claim.id])
                if not is_counted and (units := min(count, units)) and self._follow(claim, units, occurrence):
                    counted_for[claim.id].append(occurrence)
                    count -= units
            if count and (lack := self._set_aside(occurrence, count)):
                self.shortfall[occurrence] = lack

    def _follow(self, claim: Claim, units: int, occurrence: Occurrence) -> bool:
        """What a member gives back is the group's again. It returns False if that is promised to another."""
        place, start = self._holders[claim.id][1], self._free_at(claim)
        if start < occurrence.end:
            if self.table.least(place, start, occurrence.end) < units:
                return False
            self._put(occurrence, place, units, start)
        return True

    def _put(self, occurrence: Occurrence, place: Place, units: int, start: float) -> None:
        keys = self._booked.setdefault(occurrence.booking, [])
        keys.append(key := (occurrence.booking, len(keys)))
        self.table.put(key, Slot(place.taking({place.resource: units}), start, occurrence.end))

    def _set_aside(self, occurrence: Occurrence, count: int) -> int:
        """Returns how many it lacks. GPUs that are busy until then go first, so idle ones stay open."""
        table, places = self.table, self.stock(occurrence.booking).places
        start = max(occurrence.start, self.now)
        since = start if start > self.now else min(self.now + SOON_SECONDS, occurrence.end)
        for busy_only in (True, False):
            for place in places:
                if busy_only and place.node.name not in table.freeing:
                    continue
                spare = table.least(place, since, occurrence.end)
                spare -= max(0, table.least(place, self.now, self.now)) if busy_only else 0
                if (units := min(count, spare)) > 0:
                    self._put(occurrence, place, units, start)
                    if not (count := count - units):
                        return 0
        return count


def _overlap(one: Slot | Occurrence, other: Slot | Occurrence) -> bool:
    return one.start < other.end and other.start < one.end
