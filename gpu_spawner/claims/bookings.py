"""Bookings, as the rules see them. Their times are in seconds since 1970, with every week written out."""

from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, field
from typing import NamedTuple

from gpu_spawner.admission.candidates import Candidate, Drafts, find_candidates, places_of
from gpu_spawner.admission.filters import Refused, suitable
from gpu_spawner.admission.limits import Allowance
from gpu_spawner.admission.request import Request
from gpu_spawner.cluster.pods import Demand
from gpu_spawner.cluster.room import Place
from gpu_spawner.cluster.snapshot import CandidateKey, Snapshot
from gpu_spawner.config.schema import GpuConfig
from gpu_spawner.gpus.discovery import Gpu

_HOUR = 3600
_IN_FULL_SECONDS = 15 * 24 * _HOUR


@dataclass(frozen=True, slots=True, eq=False)
class Booking:
    name: str
    groups: frozenset[str]
    offer: Request
    """A request for one of the booked GPUs."""
    count: int
    per_user: int
    times: tuple[tuple[float, float], ...]
    """Each start and end, in order."""


class Occurrence(NamedTuple):
    start: float
    end: float
    booking: Booking


class Stock(NamedTuple):
    """The GPUs from which a booking can be met."""

    places: Sequence[Place] = ()
    """Each takes one GPU, and nothing else."""
    keys: frozenset[CandidateKey] = frozenset()
    kinds: frozenset[Gpu] = frozenset()
    total: int = 0
    is_endless: bool = False
    """Whether a pool can add any number of them."""


def horizon(now: float) -> float:
    """Up to this time, a calendar's occurrences are complete."""
    return now // _HOUR * _HOUR + _IN_FULL_SECONDS


@dataclass(frozen=True, eq=False)
class Calendar:
    bookings: Sequence[Booking] = ()
    drafts: Callable[[Snapshot], Drafts] = lambda snapshot: lambda model: [Demand()]
    """The site's pods, which say what nodes a member's server could run on."""
    _cache: dict[float, list[Occurrence]] = field(default_factory=dict, init=False, repr=False)

    def occurrences(self, now: float) -> list[Occurrence]:
        """Those that have not ended, in order. After two weeks, any that only repeat others are left out."""
        if (hour := now // _HOUR * _HOUR) not in self._cache:
            self._cache.clear()
            self._cache[hour] = self._from(hour)
        return [each for each in self._cache[hour] if each.end > now]

    def of_member(self, groups: Set[str], now: float) -> list[Occurrence]:
        """The present or next occurrence of each of a user's bookings, in order."""
        found: dict[Booking, Occurrence] = {}
        for each in self.occurrences(now):
            if not each.booking.groups.isdisjoint(groups):
                found.setdefault(each.booking, each)
        return list(found.values())

    def stock(self, booking: Booking, snapshot: Snapshot, config: GpuConfig) -> Stock:
        reserved = (each for each in config.reservations if not booking.groups.isdisjoint(each.groups))
        allowance = Allowance(reservations=frozenset(each.name for each in reserved))
        everywhere = find_candidates(snapshot, self.drafts(snapshot), config, allowance)

        def work_out() -> Stock:
            try:
                return _stock_of(suitable(booking.offer, everywhere, snapshot, allowance))
            except Refused:
                return Stock()

        return everywhere.cached(("stock", booking.offer), work_out)

    def _from(self, hour: float) -> list[Occurrence]:
        """A server that is out of the way of some bookings in one week is out of their way in the next."""
        every = (Occurrence(*time, booking) for booking in self.bookings for time in booking.times)
        kept: dict[Occurrence, None] = {}
        seen: set[frozenset[Booking]] = set()
        at_once: list[Occurrence] = []
        for each in sorted((each for each in every if each.end > hour), key=lambda each: each[:2]):
            at_once = [other for other in at_once if other.end > each.start] + [each]
            bookings = frozenset(other.booking for other in at_once)
            if each.start < horizon(hour) or bookings not in seen:
                kept |= dict.fromkeys(at_once)
            if each.start >= hour + _HOUR:  # An earlier one may be over before this result is made anew.
                seen.add(bookings)
        return sorted(kept, key=lambda each: each[:2])


NO_BOOKINGS = Calendar()


def under_booking(allowance: Allowance, stock: Stock) -> Allowance:
    """A member may have the booked GPUs whatever their usual limits. Their account still pays."""
    return Allowance(
        reservations=allowance.reservations,
        queue=allowance.queue,
        groups=allowance.groups,
        account=allowance.account,
        kinds=stock.kinds,
    )


def _stock_of(candidates: Sequence[Candidate]) -> Stock:
    places = [place.taking({place.resource: 1}) for place in places_of(1, candidates)]
    return Stock(
        sorted(places, key=lambda place: (bool(place.node.planned_by), place.node.name)),
        frozenset(candidate.key for candidate in candidates),
        frozenset(candidate.gpu for candidate in candidates),
        sum(candidate.supply.units for candidate in candidates),
        any(pool.max_nodes is None for candidate in candidates if (pool := candidate.node.planned_by)),
    )
