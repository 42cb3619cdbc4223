"""The REST routes of bookings."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from jupyterhub.user import User
from tornado.web import HTTPError

from gpu_spawner.admin.fitting import shortfalls
from gpu_spawner.admin.series import Series, parse_series
from gpu_spawner.admin.timing import BOOKING_SCOPE, BOOKINGS_ROUTE
from gpu_spawner.claims.bookings import Booking
from gpu_spawner.claims.routes import GpuApiHandler
from gpu_spawner.hub.bookings import BookingRefused, Bookings
from gpu_spawner.hub.runtime import Runtime
from gpu_spawner.hub.times import iso
from gpu_spawner.k8s.documents import InputError

MAX_BODY_BYTES = 16 * 1024
MAX_LIST_BYTES = 512 * 1024


class _BookingsBase(GpuApiHandler[Runtime]):
    @property
    def is_admin(self) -> bool:
        """A booking can stop anyone's server, so the scope must have no filter."""
        return BOOKING_SCOPE in self.expanded_scopes

    async def authorize(self) -> None:
        if not self.is_admin:
            raise HTTPError(403, f"This needs the scope {BOOKING_SCOPE}, with no filter.")
        await self.runtime.first_list()

    @property
    def bookings(self) -> Bookings:
        if not self.runtime.bookings.has_read:
            raise HTTPError(503, "The hub has not been able to read its bookings. Its log says why.")
        return self.runtime.bookings

    def find(self, name: str) -> tuple[Booking, Series]:
        if not (
            found := next((each for each in self.bookings.coming().items() if each[0].name == name), None)
        ):
            raise HTTPError(404, "There is no such booking.")
        return found

    def read_body(self, most_bytes: int) -> dict[str, Any]:
        if len(self.request.body) > most_bytes:
            raise HTTPError(413, f"The body is at most {most_bytes} bytes.")
        if not isinstance(body := self.get_json_body() if self.request.body else {}, dict):
            raise HTTPError(400, "The body must be a JSON object.")
        return body

    def write_in_full(self, booking: Booking, series: Series) -> None:
        bookings, time_limits = self.bookings, self.runtime.time_limits
        fitting = bookings.fitting()
        in_the_way, servers = fitting.in_the_way(booking), []
        stops = fitting.stops_for(booking) if in_the_way else {}
        for claim in in_the_way:
            end, stop = time_limits.end_of(claim), stops.get(claim.id)
            times = {"ends_at": iso(end.at) if end else None, "would_stop_at": iso(stop.at) if stop else None}
            servers.append(
                {"id": claim.id, "user": claim.user, "server": claim.server, "gpus": claim.gpus, **times}
            )
        facts = {
            "short_by": shortfalls(fitting.plan)[booking],
            "in_the_way": servers,
            "empty_groups": sorted(bookings.empty_groups() & booking.groups),
        }
        self.write(json.dumps(_described(booking, series, fitting.now) | facts))


class BookingsHandler(_BookingsBase):
    async def get(self) -> None:
        caller = self.current_user
        if not isinstance(caller, User):
            await self.authorize()
        groups, now = set() if self.is_admin else {group.name for group in caller.groups}, time.time()
        theirs = (each for each in self.bookings.coming().items() if self.is_admin or groups & each[0].groups)
        self.write(json.dumps({"bookings": [_described(*each, now) for each in theirs]}))

    async def post(self) -> None:
        await self.authorize()
        with _refusals():
            booking, series = self.bookings.add(parse_series(self.read_body(MAX_BODY_BYTES)))
        self.log.info("%s booked %s as %r.", self.current_user.name, series.what, booking.name)
        self.set_status(201)
        self.write_in_full(booking, series)


class BookingHandler(_BookingsBase):
    async def get(self, name: str) -> None:
        await self.authorize()
        self.write_in_full(*self.find(name))

    async def delete(self, name: str) -> None:
        await self.authorize()
        with _refusals():
            self.bookings.remove(self.find(name)[0])
        self.log.info("%s deleted the booking %r.", self.current_user.name, name)
        self.set_status(204)


class MakeWayHandler(_BookingsBase):
    async def post(self, name: str) -> None:
        """With `servers`, only those may be stopped. So a page stops no server that it has not shown."""
        await self.authorize()
        (booking, series), body = self.find(name), self.read_body(MAX_LIST_BYTES)
        ids = body.get("servers", [])
        if body.keys() - {"servers"} or not (isinstance(ids, list) and all(isinstance(i, str) for i in ids)):
            raise HTTPError(
                400, 'Send {}, or the ids of the servers that may be stopped as {"servers": [...]}.'
            )
        self.log.info("%s makes way for the booking %r.", self.current_user.name, name)
        self.bookings.make_way(booking, set(ids) if body else None)
        self.write_in_full(booking, series)


@contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise HTTPError(400, "%s", error) from None
    except BookingRefused as error:
        raise HTTPError(error.status, "%s", error) from None


def _described(booking: Booking, series: Series, now: float) -> dict[str, Any]:
    start, end = next((each for each in booking.times if each[1] > now), booking.times[-1])
    return series.to_json() | {"next_start": iso(start), "next_end": iso(end)}


ROUTES = [
    (BOOKINGS_ROUTE, BookingsHandler),
    (f"{BOOKINGS_ROUTE}/([^/]+)", BookingHandler),
    (f"{BOOKINGS_ROUTE}/([^/]+)/make-way", MakeWayHandler),
]
