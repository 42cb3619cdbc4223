"""Whether a new booking fits beside the others, and which servers would have to stop for a booking."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import inf

from gpu_spawner.claims.bookings import Booking, Calendar, Occurrence
from gpu_spawner.claims.claim import Claim
from gpu_spawner.claims.counts import Claims, for_newcomer
from gpu_spawner.claims.durations import end_of
from gpu_spawner.claims.plan import Plan
from gpu_spawner.cluster.lease import End
from gpu_spawner.cluster.snapshot import Snapshot
from gpu_spawner.cluster.usage import Usage
from gpu_spawner.config.schema import GpuConfig


def most_that_fit(
    booking: Booking, calendar: Calendar, snapshot: Snapshot, config: GpuConfig, now: float
) -> tuple[int, list[str]]:
    """How many of its GPUs a new booking could have every time, and the bookings that it competes with.

    What runs now does not count. Nor does a booking that lacks GPUs already, unless it would lack more.
    """
    empty = replace(snapshot, usage=Usage(), promises=(), kept=(), line={})
    stock = calendar.stock(booking, empty, config)
    if stock.is_endless:
        return booking.count, []
    others = [each for each in calendar.bookings if _meet(each, booking, now)]

    def shortfall(*bookings: Booking) -> Counter[Booking]:
        return shortfalls(Plan({}, empty, config, replace(calendar, bookings=bookings), now))

    before, fits, too_many = shortfall(*others), 0, min(booking.count, stock.total) + 1
    count = too_many - 1
    while count > fits:
        if shortfall(*others, replace(booking, count=count)) - before:
            too_many = count
        else:
            fits = count
        count = (fits + too_many) // 2
    rivals = (each for each in others if not stock.keys.isdisjoint(calendar.stock(each, empty, config).keys))
    return fits, [each.name for each in rivals]


def shortfalls(plan: Plan) -> Counter[Booking]:
    """The most GPUs that any occurrence of each booking cannot be sure of."""
    most: Counter[Booking] = Counter()
    for occurrence, count in plan.shortfall.items():
        most[occurrence.booking] = max(count, most[occurrence.booking])
    return most


def _meet(one: Booking, other: Booking, now: float) -> bool:
    return any(max(a, c, now) < min(b, d) for a, b in one.times for c, d in other.times)


def is_for(end: End | None, bookings: Iterable[Booking]) -> bool:
    """Whether one of these bookings can be the cause of a server's end."""
    if not (end and end.reason == "booking"):
        return False
    return any(start <= end.at < over for booking in bookings for start, over in booking.times)


@dataclass(frozen=True)
class Fitting:
    """The bookings against the servers as they are. Like its snapshot, it is good until the next `await`."""

    claims: Claims
    snapshot: Snapshot
    config: GpuConfig
    calendar: Calendar
    now: float

    @cached_property
    def plan(self) -> Plan:
        return Plan(
            self.claims, for_newcomer(self.snapshot, self.claims), self.config, self.calendar, self.now
        )

    def with_ends(self, ends: Mapping[str, End]) -> "Fitting":
        changed = {key: replace(self.claims[key], end=end) for key, end in ends.items()}
        return replace(self, claims={**self.claims, **changed}) if ends else self

    def in_the_way(self, booking: Booking) -> list[Claim]:
        """Newest first. No server is in the way of a booking that is sure of its GPUs."""
        short = (each for each in self.plan.shortfall if each.booking is booking)
        return _newest_first({claim.id: claim for each in short for claim in self._blocking(each)}.values())

    def stops_for(self, booking: Booking, among: Collection[str] | None = None) -> dict[str, End]:
        """The ends that would make way for a booking, by claim. Each server gets its whole warning."""
        warned = self.now + self.config.warn_before
        going = {key for key, claim in self.claims.items() if self._ends_at(claim) <= warned}
        earliest = {key: warned for key in self.claims if among is None or key in among}
        return self.with_ends(dict.fromkeys(going, End(self.now, "booking"))).stops([booking], earliest)

    def stops(self, bookings: Collection[Booking], earliest: Mapping[str, float]) -> dict[str, End]:
        """Only the claims in `earliest` may be stopped, and none before its time there."""
        fitting, ends = self, dict[str, End]()
        for occurrence in (each for each in self.plan.occurrences if each.booking in bookings):
            # A booking that begins at the same time may take what is freed, and then more is needed.
            while lack := fitting.plan.shortfall[occurrence]:
                stoppable = [
                    claim
                    for claim in fitting._blocking(occurrence)
                    if claim.id not in ends
                    if earliest.get(claim.id, inf) < min(occurrence.end, self._ends_at(claim))
                ]
                if not (chosen := _enough(_newest_first(stoppable), lack)):
                    break
                ends |= {each.id: End(max(occurrence.start, earliest[each.id]), "booking") for each in chosen}
                fitting = fitting.with_ends({each.id: End(occurrence.start, "booking") for each in chosen})
        return ends

    def _blocking(self, occurrence: Occurrence) -> list[Claim]:
        """A server that runs under another booking at that time is not stopped for this one."""
        plan, start = self.plan, max(occurrence.start, self.now)
        at_once = (each for each in plan.occurrences if each.start <= start < each.end)
        members = {claim.id for each in at_once for claim, count in plan.members_in(each) if count}
        return [c for c in plan.in_the_way(occurrence) if c.id not in members and c.state != "held"]

    def _ends_at(self, claim: Claim) -> float:
        return end.at if (end := end_of(claim, self.now)) else inf


def _newest_first(claims: Iterable[Claim]) -> list[Claim]:
    def age(claim: Claim) -> tuple[bool, str, float]:
        placed_at = claim.pod.placed_at if claim.pod else None
        return not placed_at, placed_at or "", claim.moved_at

    return sorted(claims, key=age, reverse=True)


def _enough(claims: Sequence[Claim], lack: int) -> list[Claim]:
    """The first claims that have so many GPUs, without any that a larger one after it makes needless."""
    chosen = []
    for claim in claims:
        if lack > 0:
            chosen.append(claim)
            lack -= claim.gpus
    needed = []
    for claim in reversed(chosen):
        if lack + claim.gpus <= 0:
            lack += claim.gpus
        else:
            needed.append(claim)
    return needed[::-1]
