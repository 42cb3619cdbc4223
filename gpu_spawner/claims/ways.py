"""The ways in which a claim can get GPUs: by its user's own limits, under a booking, or on loan."""

from dataclasses import replace
from math import inf
from typing import NamedTuple

from gpu_spawner.admission.limits import Allowance
from gpu_spawner.claims.bookings import Booking, Occurrence
from gpu_spawner.claims.claim import Claim
from gpu_spawner.claims.durations import lease_under, with_turnover
from gpu_spawner.claims.timetable import Span
from gpu_spawner.cluster.lease import End, Lease
from gpu_spawner.cluster.room import Places
from gpu_spawner.config.schema import GpuConfig

_WORTH_A_TURN = 8 * 3600
"""A longer default duration may never fit between a weekly booking's times."""


class Way(NamedTuple):
    allowance: Allowance
    places: Places
    span: Span
    lease: Lease
    bookings: tuple[Booking, ...] = ()
    """Those whose GPUs the claim may use."""


def span_of(asked: float | None, seconds: float, will_wait: bool, config: GpuConfig) -> Span:
    """A booking cuts short a request that named no duration, unless that would waste a turn in line."""
    if asked:
        return Span(with_turnover(seconds))
    if will_wait and seconds < inf:
        return Span(with_turnover(seconds), _WORTH_A_TURN)
    return Span(with_turnover(seconds), config.warn_before if will_wait else 0)


def usual_way(claim: Claim, allowance: Allowance, places: Places, seconds: float, config: GpuConfig) -> Way:
    assert claim.ask
    span = span_of(claim.ask.terms.duration, seconds, claim.will_wait, config)
    if claim.will_wait and not claim.has_waited and not claim.ask.terms.duration:  # It has no turn to waste.
        span = span._replace(before_booking=config.warn_before)
    return Way(allowance, places, span, lease_under(allowance, seconds))


def on_loan(way: Way, allowance: Allowance, places: Places, now: float) -> Way:
    return way._replace(allowance=allowance, places=places, lease=replace(way.lease, borrowed_at=now))


def booked_way(
    claim: Claim, usual: Way | None, allowance: Allowance, places: Places, occurrence: Occurrence, now: float
) -> Way:
    """`usual` is None if the user's own limits forbid this server, which then ends with the booking."""
    assert claim.ask
    asked, left = claim.ask.terms.duration, occurrence.end - now
    if usual:
        seconds = asked or (usual.lease.seconds and max(usual.lease.seconds, left))
        lease = replace(usual.lease, seconds=seconds, booked_until=occurrence.end)
    else:
        over = End(occurrence.end, "booking_over")
        lease = Lease(asked, over, occurrence.end, account=allowance.account)
    # What it gives back early is the group's again, so even a short server needs room until the end.
    span = Span(
        max(left, with_turnover(lease.seconds or inf)) if usual else left, enough_until=occurrence.end
    )
    return Way(allowance, places, span, lease, (occurrence.booking,))
