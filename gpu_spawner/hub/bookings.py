"""Keeps the bookings, hands them to the rules, and sets and lifts the ends that they cause.

They have a table of their own in the hub's database. Unlike the ledger's, that can be read before the first
spawn is judged.
"""

import asyncio
import json
import logging
import time
from collections.abc import Callable, Collection
from typing import Any

from jupyterhub import orm
from sqlalchemy import Column, MetaData, Table, Unicode, UnicodeText
from sqlalchemy.exc import SQLAlchemyError

from gpu_spawner.admin.fitting import Fitting, is_for, most_that_fit
from gpu_spawner.admin.series import Series, parse_series
from gpu_spawner.admission.candidates import Drafts
from gpu_spawner.admission.request import quote
from gpu_spawner.admission.wording import kind_name, listing
from gpu_spawner.claims.bookings import Booking, Calendar
from gpu_spawner.claims.claim import Claim, Transition
from gpu_spawner.claims.controller import Controller
from gpu_spawner.claims.durations import end_of
from gpu_spawner.cluster.snapshot import Snapshot
from gpu_spawner.hub.time_limits import TimeLimits
from gpu_spawner.k8s.documents import InputError

MOST_BOOKINGS = 100
RETRY_SECONDS = 30

_BOOKINGS = Table(
    "gpu_spawner_bookings",
    MetaData(),
    Column("name", Unicode(63), primary_key=True),
    Column("booking", UnicodeText, nullable=False),
)
_NO_DATABASE = "The hub cannot use its table of bookings, so nothing has changed. Its log says why."


class BookingRefused(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class StoredBookings:
    def __init__(self, db: Any, log: logging.Logger) -> None:
        """`db` is the hub's own session."""
        self._db, self._log = db, log

    def read(self) -> list[Series]:
        try:
            _BOOKINGS.create(self._db.connection(), checkfirst=True)
            rows = self._db.execute(_BOOKINGS.select()).all()
            self._db.commit()
        except SQLAlchemyError as error:
            raise self._failure(error) from None
        found = []
        for row in rows:
            try:
                found.append(parse_series(json.loads(row.booking)))
            except (InputError, ValueError) as error:
                self._log.error("gpu-spawner leaves out the stored booking %r: %s", row.name, error)
        return found

    def write(self, removed: Collection[str], added: Series | None = None) -> None:
        try:
            self._db.execute(_BOOKINGS.delete().where(_BOOKINGS.c.name.in_(removed)))
            if added:
                self._db.execute(
                    _BOOKINGS.insert().values(name=added.name, booking=json.dumps(added.to_json()))
                )
            self._db.commit()
        except SQLAlchemyError as error:
            raise self._failure(error) from None

    def _failure(self, error: SQLAlchemyError) -> BookingRefused:
        self._db.rollback()
        self._log.error("gpu-spawner cannot use its table of bookings: %s", error)
        return BookingRefused(503, _NO_DATABASE)


class Bookings:
    def __init__(
        self,
        db: Any,
        controller: Controller,
        time_limits: TimeLimits,
        drafts: Callable[[Snapshot], Drafts],
        log: logging.Logger,
    ) -> None:
        """`db` is None for a spawner that has no hub. Make this before the first `await`."""
        self._db, self._controller, self._time_limits = db, controller, time_limits
        self._stored, self._drafts, self._log = StoredBookings(db, log), drafts, log
        self._all: dict[Booking, Series] = {}
        self.has_read = self._is_lifting = False
        if db:
            self._keep_reading()
            controller.listeners.append(self._watch_for_orphans)

    def coming(self) -> dict[Booking, Series]:
        """Those that are not over, with the next to begin first."""
        now = time.time()
        nexts = {each: next((start for start, end in each.times if end > now), None) for each in self._all}
        order = sorted((start, each.name, each) for each, start in nexts.items() if start)
        return {each: self._all[each] for _, _, each in order}

    def fitting(self) -> Fitting:
        controller = self._controller
        snapshot = controller.cluster.snapshot()
        return Fitting(controller.claims, snapshot, controller.config, controller.calendar, time.time())

    def empty_groups(self) -> set[str]:
        """The bookings' groups that have no member, which may be for a slip in their names."""
        if not (groups := {group for booking in self._all for group in booking.groups}):
            return groups
        with_members = self._db.query(orm.Group.name).filter(
            orm.Group.name.in_(groups), orm.Group.users.any()
        )
        return groups - {name for (name,) in with_members}

    def add(self, series: Series) -> tuple[Booking, Series]:
        """Raises BookingRefused. Bookings that are over are deleted on the way."""
        coming = self.coming()
        if any(each.name.casefold() == series.name.casefold() for each in coming):
            raise BookingRefused(409, f"There is a booking named {quote(series.name)} already.")
        if len(coming) >= MOST_BOOKINGS:
            raise BookingRefused(
                409, f"There are {MOST_BOOKINGS} bookings, which is the most that a hub has."
            )
        series = _checked(series, self.fitting())
        self._stored.write([each.name for each in self._all if each not in coming], series)
        self._hand_over(coming | {(booking := series.to_booking()): series})
        return booking, series

    def remove(self, booking: Booking) -> None:
        self._stored.write([booking.name])
        self._hand_over({each: series for each, series in self._all.items() if each is not booking})
        self._lift(lambda claim: is_for(end_of(claim, time.time()), [booking]))

    def make_way(self, booking: Booking, among: Collection[str] | None) -> None:
        """Gives an end to as many servers as the booking needs. `among` has their claims' ids."""
        for key, end in self.fitting().stops_for(booking, among).items():
            claim = self._controller.claims[key]
            self._log.info("%s:%s will be stopped for the booking %r.", *claim.key, booking.name)
            self._time_limits.set_end(claim, end)

    def _keep_reading(self) -> None:
        try:
            self._hand_over({each.to_booking(): each for each in self._stored.read()})
            self.has_read = True
        except BookingRefused:
            asyncio.get_running_loop().call_later(RETRY_SECONDS, self._keep_reading)

    def _hand_over(self, bookings: dict[Booking, Series]) -> None:
        self._all = bookings
        self._controller.set_calendar(Calendar(list(bookings), self._drafts))

    def _watch_for_orphans(self, transition: Transition) -> None:
        """A server that was starting when its booking was deleted still has that end on its pod."""
        if not self._is_lifting and self._is_orphan(transition.after):
            self._is_lifting = True
            asyncio.get_running_loop().call_soon(self._lift, self._is_orphan)

    def _is_orphan(self, claim: Claim) -> bool:
        end = end_of(claim, time.time())
        return bool(self.has_read and end and end.reason == "booking" and not is_for(end, self._all))

    def _lift(self, is_freed: Callable[[Claim], bool]) -> None:
        """Gives servers back the end that they would have had, unless another booking needs them to go."""
        self._is_lifting, fitting = False, self.fitting()
        # A server's time counts from when it is ready. An end that was set before then would count instead.
        timed = (c for c in fitting.claims.values() if c.pod and (c.end or not (c.lease and c.lease.seconds)))
        freed = {claim.id: claim for claim in timed if is_freed(claim)}
        if not freed:
            return
        told = {key: end.at for key, claim in freed.items() if (end := end_of(claim, fitting.now))}
        ends = {key: self._time_limits.end_without_booking(claim) for key, claim in freed.items()}
        for key, end in (ends | fitting.with_ends(ends).stops(self._all, told)).items():
            self._time_limits.set_end(freed[key], end)


def _checked(series: Series, fitting: Fitting) -> Series:
    """Returns the booking with its mode filled in, if the cluster can meet it."""
    calendar, snapshot, config = fitting.calendar, fitting.snapshot, fitting.config
    if series.to_booking().times[-1][1] <= fitting.now:
        raise BookingRefused(400, "That time has passed.")
    if not snapshot.is_readable:
        raise BookingRefused(
            503, "The hub cannot read the cluster's nodes, so it cannot tell what would fit."
        )
    kinds = calendar.stock(series.to_booking(), snapshot, config).kinds
    if not kinds:
        offered = listing(
            sorted({kind_name(each.gpu) for node in snapshot.gpu_nodes for each in node.supplies})
        )
        cause = f"{series.what} cannot be booked, because no node that is open to these groups has any."
        raise BookingRefused(400, f"{cause} The cluster has {offered or 'no GPUs'}.")
    # A request that names no mode gets a whole card if it can, and a booking must not count slices as cards.
    ways = {(gpu.mode, gpu.mig_profile) for gpu in kinds}
    if len(ways := {way for way in ways if way[0] == "exclusive"} or ways) > 1:
        choices = listing(sorted(map(kind_name, kinds)), "or")
        raise BookingRefused(400, f"Say with gpu_mode and gpu_mig_profile which you mean: {choices}.")
    series = series.model_copy(update=dict(zip(("gpu_mode", "gpu_mig_profile"), ways.pop(), strict=True)))
    booking = series.to_booking()
    most, rivals = most_that_fit(booking, calendar, snapshot, config, fitting.now)
    if most >= booking.count:
        return series
    total = calendar.stock(booking, snapshot, config).total
    cause = f"{series.what} cannot be booked. These groups can use {total}"
    cause += f", which at that time they share with the booking{'s' * (len(rivals) > 1)} " * bool(rivals)
    instead = f"{most} would fit." if most else "None would fit, so choose another time."
    raise BookingRefused(400 if booking.count > total else 409, f"{cause}{listing(rivals)}. {instead}")
