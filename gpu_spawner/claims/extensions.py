"""Whether a running server may keep its GPUs for longer. It may if that delays no waiter and no booking."""

from dataclasses import replace

from gpu_spawner.admission.verdicts import Refusal
from gpu_spawner.admission.wording import exact_duration
from gpu_spawner.claims.bookings import Calendar
from gpu_spawner.claims.claim import Claim
from gpu_spawner.claims.counts import Claims, running_places, with_promises
from gpu_spawner.claims.durations import end_of, round_down
from gpu_spawner.claims.plan import SOON_SECONDS, Plan
from gpu_spawner.claims.rules import Allowances, step
from gpu_spawner.cluster.lease import End
from gpu_spawner.cluster.snapshot import Snapshot
from gpu_spawner.config.schema import GpuConfig

_WAITER = Refusal("taken", "Someone in line is waiting for your GPUs.")
_BOOKED = Refusal("booked", "Your GPUs are needed for a booking.")
_BLIND = Refusal("unavailable", "The hub cannot read the cluster. Try again in a moment.")
_ONLY_BOOKED = Refusal("limit", "You have these GPUs only for as long as your group's booking lasts.")
_NO_MORE = "No extension is possible at the moment."
_LEAST_SECONDS = 60


def why_not_extend(
    claim: Claim,
    until: float,
    claims: Claims,
    snapshot: Snapshot,
    allowances: Allowances,
    config: GpuConfig,
    calendar: Calendar,
    now: float,
) -> Refusal | None:
    """The line and the bookings are worked out with the new end and without it, and compared."""
    end = present.at if (present := end_of(claim, now)) else now

    def offering(latest: float) -> str:
        most = round_down(latest - now) if latest < until else 0
        return f"You can have up to {exact_duration(most)} from now." if most and end < now + most else ""

    over = claim.lease.latest_end if claim.lease else None
    if over and over.reason == "booking_over" and until > over.at:
        return replace(_ONLY_BOOKED, instead=offering(over.at))
    if not (calendar.occurrences(now) or any(each.is_in_line for each in claims.values())):
        return None
    if snapshot.coverage == "none" or not (place := running_places(snapshot, [claim]).get(claim.key)):
        return _BLIND

    def outcome(claims: Claims) -> tuple[Claims, Plan]:
        after, _ = step(claims, snapshot, allowances, config, now, calendar)
        return after, Plan(after, with_promises(snapshot, after), config, calendar, now)

    before, plan = outcome(claims)
    others = [each for each in before.values() if each.state == "waiting" and each.key != claim.key]
    key = place.node.name, place.resource
    # For a waiter that has no time of its own, any extension may be a delay.
    is_awaited = any(e.standing and key in e.standing.want.candidates and not e.starts_by for e in others)

    def trial(until: float) -> Refusal | None:
        after, new_plan = outcome({**claims, claim.id: replace(claim, end=End(until, "time_limit"))})
        if new_plan.shortfall - plan.shortfall:
            return _BOOKED
        return _WAITER if is_awaited or any(_is_delayed(e, after.get(e.id)) for e in others) else None

    if not (refusal := trial(until)):
        return None
    if own := plan.table.remove(("end", claim.id)):
        plan.table.put(("end", claim.id), own._replace(start=now))
    if not is_awaited and (instead := offering(plan.table.closes_at(place))):
        return replace(refusal, instead=instead)
    # Another plan may have room for a little more, though this one has none.
    is_final = is_awaited or until <= end + _LEAST_SECONDS or trial(end + _LEAST_SECONDS)
    return replace(refusal, instead=_NO_MORE if is_final else "A shorter time may work.")


def _is_delayed(before: Claim, after: Claim | None) -> bool:
    if before.starts_by is None or not after or after.state != "waiting":
        return False
    return after.starts_by is None or after.starts_by > before.starts_by + SOON_SECONDS
