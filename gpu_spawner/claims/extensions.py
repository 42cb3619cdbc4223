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
    if (
        (latest := claim.lease and claim.lease.latest_end)
        and latest.reason == "booking_over"
        and until > latest.at
    ):
        return _ONLY_BOOKED
    if not (calendar.occurrences(now) or any(each.is_in_line for each in claims.values())):
        return None
    if snapshot.coverage == "none" or not (place := running_places(snapshot, [claim]).get(claim.key)):
        return _BLIND

    def outcome(claims: Claims) -> tuple[Claims, Plan]:
        after, _ = step(claims, snapshot, allowances, config, now, calendar)
        return after, Plan(after, with_promises(snapshot, after), config, calendar, now)

    before, plan = outcome(claims)
    after, new_plan = outcome({**claims, claim.id: replace(claim, end=End(until, "time_limit"))})
    others = [each for each in before.values() if each.state == "waiting" and each.key != claim.key]
    rivals = [
        e for e in others if e.standing and (place.node.name, place.resource) in e.standing.want.candidates
    ]
    if new_plan.shortfall - plan.shortfall:
        refusal = _BOOKED
    elif any(each.starts_by is None for each in rivals):  # With no time of its own, any delay may be one.
        return _WAITER
    elif any(_is_delayed(each, after.get(each.id)) for each in others):
        refusal = _WAITER
    else:
        return None
    if own := plan.table.remove(("end", claim.id)):
        plan.table.put(("end", claim.id), own._replace(start=now))
    most, end = round_down(plan.table.closes_at(place) - now), end_of(claim, now)
    if end and end.at < now + most < until:
        return replace(refusal, instead=f"You can have up to {exact_duration(most)} from now.")
    return refusal


def _is_delayed(before: Claim, after: Claim | None) -> bool:
    if before.starts_by is None or not after or after.state != "waiting":
        return False
    return after.starts_by is None or after.starts_by > before.starts_by + SOON_SECONDS
