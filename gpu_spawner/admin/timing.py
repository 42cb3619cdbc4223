"""What the admin's page says about time: ends, promised starts, bookings, and the week's timetable."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import cache, cached_property
from math import ceil, inf
from typing import NamedTuple, Protocol
from urllib.parse import quote

from gpu_spawner.admin.charts import Segment
from gpu_spawner.admin.fitting import Fitting, is_for, shortfalls
from gpu_spawner.admin.overview import Kind, Overview, is_waiter, kind_of, kind_of_gpu
from gpu_spawner.admin.series import Series, zone_named
from gpu_spawner.admin.week import Use, bars, rows_of_line, rows_of_servers
from gpu_spawner.claims.bookings import Booking
from gpu_spawner.claims.claim import Claim, id_of
from gpu_spawner.cluster.lease import End
from gpu_spawner.cluster.servers import Server
from gpu_spawner.cluster.snapshot import Want
from gpu_spawner.usage.recorder import placed_at

BOOKINGS_ROUTE = "/api/gpu/bookings"
BOOKING_SCOPE = "admin:servers"


class Bookings(Protocol):
    has_read: bool

    def coming(self) -> Mapping[Booking, Series]: ...

    def fitting(self) -> Fitting: ...

    def empty_groups(self) -> set[str]: ...


class TimeLimits(Protocol):
    def end_of(self, claim: Claim) -> End | None: ...


class Listed(NamedTuple):
    series: Series
    route: str
    start: float
    end: float
    """Of the present or the next occurrence."""
    short_by: int
    stopping: int
    """How many servers will be stopped for it."""
    empty_groups: list[str]


@dataclass
class Timetable:
    bookings: list[tuple[Booking, list[tuple[float, float]]]] = field(default_factory=list)
    servers: list[Use] = field(default_factory=list)
    line: list[Use] = field(default_factory=list)


class Timing:
    """It serves one rendering of the page."""

    rows_of_servers, rows_of_line = staticmethod(rows_of_servers), staticmethod(rows_of_line)
    route, never = BOOKINGS_ROUTE, inf

    def __init__(
        self,
        bookings: Bookings,
        time_limits: TimeLimits,
        overview: Overview,
        zone: str,
        has_scope: Callable[[str], bool],
    ) -> None:
        """`zone` is the browser's. The hub needs it because the timetable's days begin at its midnight."""
        self._bookings, self._time_limits, self._overview = bookings, time_limits, overview
        self._fitting, self._has_scope = bookings.fitting(), has_scope
        self.now, self.zone = self._fitting.now, zone_named(zone) or UTC
        self.has_read, self.may_book = bookings.has_read, has_scope(BOOKING_SCOPE)
        self._today = datetime.fromtimestamp(self.now, self.zone).replace(
            hour=0, minute=0, second=0, microsecond=0
        )
        self._midnights = [(self._today + timedelta(days)).timestamp() for days in range(8)]

    def clock(self, at: float) -> str:
        """Such as `14:30`, with the day if that is not today."""
        moment = datetime.fromtimestamp(at, self.zone)
        year = f" {moment.year}" * (moment.year != self._today.year and at >= self._midnights[-1])
        return f"{moment:%a} {moment.day} {moment:%b}{year}, " * (moment.date() != self._today.date()) + (
            f"{moment:%H:%M}"
        )

    def by(self, at: float) -> str:
        """A promised time is rounded up, as on the waiter's own pages."""
        return self.clock(60 * ceil(at / 60))

    def span(self, start: float, end: float) -> str:
        first, last = (datetime.fromtimestamp(at, self.zone) for at in (start, end))
        return f"{self.clock(start)} to {f'{last:%H:%M}' if first.date() == last.date() else self.clock(end)}"

    @property
    def has_ends(self) -> bool:
        return bool(self._ends)

    def end_of(self, server: Server) -> End | None:
        return self._ends.get(id_of(server))

    def may_extend(self, server: Server) -> bool:
        """An owner's claim on borrowed GPUs is the one end that an admin cannot move."""
        end, scope = self.end_of(server), f"{BOOKING_SCOPE}!server={server.user}/{server.name}"
        return bool(end and end.reason != "owner" and self._has_scope(scope))

    def bars(self, name: str, *times: tuple[float, float]) -> list[Segment]:
        return bars(name, times, self._midnights)

    @cached_property
    def days(self) -> list[Segment]:
        """A day on which the clocks change is as wide as it is long."""
        days = [self._today + timedelta(days) for days in range(7)]
        times = zip(days, self._midnights, self._midnights[1:], strict=False)
        return [self.bars(f"{day:%a} {day.day}", (start, end))[0] for day, start, end in times]

    @cached_property
    def listed(self) -> list[Listed]:
        if not (coming := self._bookings.coming()):
            return []
        plan, empty, listed = self._fitting.plan, self._bookings.empty_groups(), []
        short, claims = shortfalls(plan), self._fitting.claims
        cut = [(claims[key].node, end) for key, end in self._ends.items() if end.reason == "booking"]
        for booking, series in coming.items():
            start, end = next(each for each in booking.times if each[1] > self.now)
            nodes = {node for node, _ in plan.stock(booking).keys}
            stopping = sum(node in nodes and is_for(its, [booking]) for node, its in cut)
            route = f"{BOOKINGS_ROUTE}/{quote(booking.name)}"
            listed.append(
                Listed(series, route, start, end, short[booking], stopping, sorted(empty & booking.groups))
            )
        return listed

    @cached_property
    def timetables(self) -> Mapping[Kind, Timetable]:
        """Only for the kinds that someone has, awaits or has booked this week."""
        tables: defaultdict[Kind, Timetable] = defaultdict(Timetable)
        for booking in self._bookings.coming():
            if times := [
                each for each in booking.times if self.now < each[1] and each[0] < self._midnights[-1]
            ]:
                for kind in {kind_of_gpu(gpu) for gpu in self._fitting.plan.stock(booking).kinds}:
                    tables[kind].bookings.append((booking, times))
        for server in (holder.server for holder in self._overview.holders or () if holder.server.node):
            kind = kind_of(server, self._overview.nodes.get(server.node or ""), self._fitting.config)
            start, end = placed_at(server) or self.now, self.end_of(server)
            tables[kind].servers.append(
                Use(server.user, server.name, server.gpus, start, end.at if end else inf)
            )
        for kind, use in self._line():
            tables[kind].line.append(use)
        return tables

    @cached_property
    def _ends(self) -> dict[str, End]:
        # Asking for an end can start a server's clock, which writes to the claims.
        timed = [each for each in self._fitting.claims.values() if each.pod and (each.lease or each.end)]
        return {claim.id: end for claim in timed if (end := self._time_limits.end_of(claim))}

    def _line(self) -> Iterator[tuple[Kind, Use]]:
        """A waiter that has no slot yet is shown under each kind that would do."""

        @cache
        def kinds_of(want: Want, node: str | None) -> set[Kind]:
            places = want.places.on(node) if node else want.places
            return {
                kind_of_gpu(s.gpu) for p in places for s in p.node.supplies if s.gpu.resource == p.resource
            }

        line = sorted(filter(is_waiter, self._fitting.claims.values()), key=lambda claim: claim.joined_at)
        for claim, standing in ((claim, claim.standing) for claim in line if claim.standing):
            start = self.now if claim.state == "held" else claim.starts_by or inf
            slot = self._fitting.plan.table.slots.get(claim.id) if claim.starts_on else None
            end = slot.end if slot else start + standing.span.seconds
            use = Use(claim.user, claim.server, claim.gpus, start, end)
            yield from ((kind, use) for kind in kinds_of(standing.want, claim.starts_on))
