"""What a booking decides for its members' claims, during one pass along the line."""

from collections import Counter
from dataclasses import replace

from gpu_spawner.admission.limits import Allowance
from gpu_spawner.admission.verdicts import Refusal
from gpu_spawner.admission.wording import duration
from gpu_spawner.claims.bookings import Booking, Calendar, Occurrence, under_booking
from gpu_spawner.claims.claim import Claim, Standing, changed
from gpu_spawner.claims.counts import Claims
from gpu_spawner.claims.joining import made_to_wait, why_not_join
from gpu_spawner.claims.timetable import Span
from gpu_spawner.claims.turns import Turns
from gpu_spawner.claims.ways import Way, booked_way
from gpu_spawner.cluster.snapshot import Want
from gpu_spawner.config.schema import GpuConfig

VACATING_SECONDS = 60
"""A booking's member waits this long for its GPUs to be given back, even without having asked to wait."""


class Members:
    def __init__(
        self, turns: Turns, claims: Claims, config: GpuConfig, calendar: Calendar, now: float
    ) -> None:
        self._turns, self._claims, self._config = turns, claims, config
        self._calendar, self._now = calendar, now
        self._ahead: Counter[Occurrence] = Counter()

    def due_for(self, claim: Claim, allowance: Allowance) -> list[Occurrence]:
        """The user's bookings that are under way, or that begin before the claim's wait ends."""
        return [
            each
            for each in self._calendar.of_member(allowance.groups, self._now)
            if each.start <= self._now or (claim.will_wait and each.start < (claim.deadline or each.end))
        ]

    def may_stay_into(self, claim: Claim, allowance: Allowance) -> tuple[Booking, ...]:
        """A member who comes early may stay on into their booking."""
        return tuple(each.booking for each in self._coming(allowance) if self._has_room(each, claim))

    def with_hint(self, refusal: Refusal, allowance: Allowance) -> Refusal:
        if not (coming := self._coming(allowance)):
            return refusal
        hint = f"Your group's next booking begins in {duration(coming[0].start - self._now)}."
        return replace(refusal, instead=f"{refusal.instead} {hint}".strip())

    def decide(
        self, claim: Claim, occurrence: Occurrence, usual: Allowance, own: Way | Refusal
    ) -> Claim | None:
        """`own` is the claim's way by its user's own limits. Returns None to leave the claim to those."""
        turns, ask, config, snapshot = self._turns, claim.ask, self._config, self._turns.snapshot
        assert ask
        assert turns.plan
        if not self._is_within(occurrence, claim):
            return None
        allowance = under_booking(usual, turns.plan.stock(occurrence.booking))
        if not (want := ask.want(snapshot, config, allowance)).places:
            return None
        is_usual = isinstance(own, Way) and want.candidates <= ask.want(snapshot, config, usual).candidates
        own_way = own if isinstance(own, Way) and is_usual else None
        way = booked_way(claim, own_way, allowance, want.places, occurrence, self._now)
        claim, standing = changed(claim, account=usual.account), Standing(0, want)
        if occurrence.start > self._now:
            why = "Your group's booking has not begun."
        elif not self._has_room(occurrence, claim):
            why = f"Your group is using all {occurrence.booking.count} of its booked GPUs."
        else:
            verdict = None if claim.has_waited else turns.arrive(claim, way)
            if isinstance(verdict, Claim) and claim.has_spawn:
                return verdict
            may_take = claim.has_waited or isinstance(verdict, Claim)
            if may_take and (taken := turns.take(changed(claim, has_waited=True), way, standing)):
                return taken
            why = "The booked GPUs are still in use."
            if (
                claim.may_linger
                and not claim.is_switching
                and turns.is_due_soon(claim, way, VACATING_SECONDS)
            ):
                return self._await(made_to_wait(claim, config, self._now), occurrence, want, why)
        if is_usual:
            return None
        if refusal := why_not_join(claim, Refusal("taken", why), self._claims, config):
            return claim.ended(refusal)
        return self._await(claim, occurrence, want, why)

    def _await(self, claim: Claim, occurrence: Occurrence, want: Want, why: str) -> Claim:
        """It keeps no room, because the booking does."""
        self._ahead[occurrence] += claim.gpus
        span, plan = Span(occurrence.end - occurrence.start), self._turns.plan
        standing = Standing(self._ahead[occurrence], want, why, span=span)
        assert plan
        is_certain = occurrence.start > self._now and standing.number <= plan.sure_for(occurrence, claim.key)
        starts_by = occurrence.start if is_certain else None
        times = {"held_until": None, "starts_by": starts_by, "starts_on": None}
        return changed(claim, state="waiting", has_waited=True, standing=standing, **times)

    def _coming(self, allowance: Allowance) -> list[Occurrence]:
        return [
            each for each in self._calendar.of_member(allowance.groups, self._now) if each.start > self._now
        ]

    def _others_in(self, occurrence: Occurrence, claim: Claim) -> list[tuple[Claim, int]]:
        assert self._turns.plan
        return [each for each in self._turns.plan.members_in(occurrence) if each[0].key != claim.key]

    def _is_within(self, occurrence: Occurrence, claim: Claim) -> bool:
        own = sum(count for other, count in self._others_in(occurrence, claim) if other.user == claim.user)
        return own + claim.gpus <= occurrence.booking.per_user

    def _has_room(self, occurrence: Occurrence, claim: Claim) -> bool:
        used = sum(count for _, count in self._others_in(occurrence, claim))
        return used + claim.gpus <= occurrence.booking.count and self._is_within(occurrence, claim)
