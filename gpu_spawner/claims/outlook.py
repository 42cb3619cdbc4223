"""What `step` would do with one more claim, so that the selector can say it first. It changes nothing.

It follows the path that `rules.py` takes for a new claim, but in the plan as the last step left it. So it
costs no pass along the line, and all open forms can share one.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from math import inf
from typing import Any, Literal, NamedTuple, TypeVar

from gpu_spawner.admission.limits import Allowance
from gpu_spawner.admission.verdicts import Refusal
from gpu_spawner.claims.asks import ChosenGpus, OwnGpus
from gpu_spawner.claims.bookings import Calendar, Occurrence, under_booking
from gpu_spawner.claims.claim import Claim, ServerKey
from gpu_spawner.claims.counts import Claims
from gpu_spawner.claims.durations import duration_of, round_down, without_turnover
from gpu_spawner.claims.lending import Recall, Recalls, is_lender
from gpu_spawner.claims.plan import Plan
from gpu_spawner.claims.standings import paying_for, widest
from gpu_spawner.claims.timetable import Slot, Span, Timetable
from gpu_spawner.claims.ways import Way, booked_way, on_loan, usual_way
from gpu_spawner.cluster.lease import End
from gpu_spawner.cluster.pools import may_grow
from gpu_spawner.cluster.room import Place
from gpu_spawner.cluster.snapshot import Snapshot, Want
from gpu_spawner.config.schema import GpuConfig

Result = TypeVar("Result")
_VACATING_SECONDS = 60


class Prospect(NamedTuple):
    start: Literal["now", "soon", "in_line", "never"]
    """With `soon`, room is made for the claim, which waits for that without having asked to. With `in_line`,
    it is refused unless it will wait."""
    allowance: Allowance
    """The one that it comes under."""
    seconds: float | None = None
    """How long it may run."""
    end: End | None = None
    """When it will be stopped, if that is sooner."""
    free_for: int | None = None
    """The longest duration that could start now, if the GPUs are needed before the user's limit is up."""
    starts_by: float | None = None
    is_borrowed: bool = False
    is_recall: bool = False
    """Whether borrowers would be stopped for it."""
    why_never: str = ""


def plan_for_newcomer(
    snapshot: Snapshot, claims: Claims, config: GpuConfig, calendar: Calendar, now: float
) -> Plan:
    """`snapshot` is from `for_newcomer`. As in `step`, bookings and slots come before what it keeps."""
    plan = Plan(claims, replace(snapshot, kept=()), config, calendar, now)
    plan.keep(snapshot.kept)
    return plan


class Outlook:
    def __init__(
        self,
        claims: Claims,
        snapshot: Snapshot,
        plan: Plan | None,
        config: GpuConfig,
        calendar: Calendar,
        now: float,
    ) -> None:
        """`snapshot` and `plan` are as a newcomer finds them. There is a plan only if `needs_plan`."""
        self.snapshot, self.plan, self.config, self.now = snapshot, plan, config, now
        self._claims, self._calendar = claims, calendar
        self._known: dict[Hashable, Any] = {}

    def of(self, claim: Claim, allowance: Allowance) -> Prospect:
        """`allowance` counts what the user's other servers hold."""
        claim = replace(claim, has_waited=not claim.has_spawn)  # It gets its GPUs by way of the line.
        assert claim.ask
        usual = paying_for(claim, allowance, lambda each: each, self.snapshot, self.config)
        if isinstance(usual, Refusal):
            return Prospect("never", allowance, why_never=usual.message)
        want = claim.ask.want(self.snapshot, self.config, usual)
        way = self._usual_way(claim, usual, want)
        for each in self.bookings_of(usual):
            is_in_time = each.start <= self.now or (
                claim.will_wait and each.start < (claim.deadline or each.end)
            )
            if is_in_time and (booked := self._under_booking(claim, each, usual, way, want)):
                return booked
        if isinstance(way, Refusal):
            return Prospect("never", usual, why_never=way.cause)
        return self._as_usual(claim, way, want)

    def bookings_of(self, allowance: Allowance) -> list[Occurrence]:
        return self._calendar.of_member(allowance.groups, self.now) if self.plan else []

    def left_in(self, occurrence: Occurrence, server: ServerKey) -> tuple[int, int]:
        """How many of the booked GPUs are left to the group, and how many more this user may have."""
        plan, booking = self.plan, occurrence.booking
        assert plan
        members = self._once(("members", occurrence), lambda: plan.members_in(occurrence))
        others = [(claim.user, count) for claim, count in members if claim.key != server]
        own = sum(count for user, count in others if user == server[0])
        return max(0, booking.count - sum(count for _, count in others)), max(0, booking.per_user - own)

    def seen_by_members(self, occurrence: Occurrence) -> Snapshot:
        """The cluster with the booked GPUs free."""
        plan = self.plan
        assert plan

        def work_out() -> Snapshot:
            with plan.without(plan.slots_of([occurrence.booking])):
                kept = [*plan.snapshot.kept, *self._freed_from_line(), *plan.table.out_of_reach(self.now)]
            return replace(plan.snapshot, kept=kept)

        return self._once(("snapshot", occurrence), work_out)

    def _usual_way(self, claim: Claim, allowance: Allowance, want: Want) -> Way | Refusal:
        assert claim.ask
        if cause := allowance.why_not(claim.gpus):
            return Refusal("limit", cause)
        if isinstance(seconds := duration_of(claim.ask.terms.duration, allowance), Refusal):
            return seconds
        coming = (each for each in self.bookings_of(allowance) if each.start > self.now)
        open_to_it = (each.booking for each in coming if min(self.left_in(each, claim.key)) >= claim.gpus)
        return usual_way(claim, allowance, want.places, seconds, self.config)._replace(
            bookings=tuple(open_to_it)
        )

    def _as_usual(self, claim: Claim, way: Way, want: Want) -> Prospect:
        assert claim.ask
        if prospect := self._at_once(claim, way):
            return prospect
        later = Prospect("in_line", way.allowance, way.lease.seconds, free_for=self._free_for(claim, way))
        if self._can_recall(claim, way):
            return later._replace(start="in_line" if claim.is_switching else "soon", is_recall=True)
        if (widened := widest(claim.ask, way.allowance, self.config)) is not way.allowance:
            want = claim.ask.want(self.snapshot, self.config, widened)
            loan = on_loan(way, widened, want.places, self.now)
            if prospect := self._at_once(claim, loan):
                return prospect
            later = later._replace(free_for=self._free_for(claim, loan))
        if not want.candidates:
            return Prospect("never", way.allowance)
        return later._replace(starts_by=self._turn_of(claim, way, want))

    def _under_booking(
        self, claim: Claim, occurrence: Occurrence, usual: Allowance, own: Way | Refusal, usual_want: Want
    ) -> Prospect | None:
        """Returns None unless the booking decides the claim."""
        assert claim.ask
        assert self.plan
        allowance = under_booking(usual, self.plan.stock(occurrence.booking))
        to_group, to_user = self.left_in(occurrence, claim.key)
        if claim.gpus > to_user or not (want := claim.ask.want(self.snapshot, self.config, allowance)).places:
            return None
        own_way = own if isinstance(own, Way) and want.candidates <= usual_want.candidates else None
        way = booked_way(claim, own_way, allowance, want.places, occurrence, self.now)
        later = Prospect("in_line", allowance, way.lease.seconds, way.lease.latest_end)
        if occurrence.start <= self.now and claim.gpus <= to_group:
            if prospect := self._at_once(claim, way):
                return prospect._replace(free_for=None)
            slot = self._earliest(way, self._span(claim, way))
            if slot and slot.start <= self.now + _VACATING_SECONDS and not claim.is_switching:
                return later._replace(start="soon")
        if own_way:
            return None
        ahead = sum(
            other.gpus
            for other in self._line
            if other.standing and not other.standing.places and other.key != claim.key
            if not other.standing.want.candidates.isdisjoint(want.candidates)
        )
        is_certain = occurrence.start > self.now and ahead + claim.gpus <= occurrence.booking.count
        return later._replace(starts_by=occurrence.start if is_certain and self._can_promise(claim) else None)

    def _at_once(self, claim: Claim, way: Way) -> Prospect | None:
        span, end = self._span(claim, way), way.lease.latest_end
        if not (slot := self._in_table(way, ("now", span), lambda table: table.slot_now(way.places, span))):
            return None
        if slot.end < min(self.now + (way.lease.seconds or inf), end.at if end else inf) and self.plan:
            is_booked = slot.end in self.plan.table.booking_starts and self.plan.booking_at(
                slot.end, slot.place
            )
            end = End(slot.end, "booking" if is_booked else "waiter")
        if end and end.at >= self.now + (way.lease.seconds or inf):
            end = None
        free_for, is_borrowed = self._free_for(claim, way), way.lease.borrowed_at is not None
        return Prospect("now", way.allowance, way.lease.seconds, end, free_for, is_borrowed=is_borrowed)

    def _free_for(self, claim: Claim, way: Way) -> int | None:
        def closes_at(table: Timetable) -> float:
            if not ((best := table.room.best(way.places)) and table.room.fits(best)):
                return self.now
            if table.closes_at(best) == inf:
                return inf
            return max(map(table.closes_at, table.room.fitting(way.places)))

        if not self.plan or (until := self._in_table(way, "closes", closes_at)) == inf:
            return None
        seconds = without_turnover(until - self.now - self._hold(claim))
        return (round_down(seconds) or None) if seconds < (way.allowance.max_duration or inf) else None

    def _turn_of(self, claim: Claim, way: Way, want: Want) -> float | None:
        """A waiter's time is unknown if that of someone ahead is, who would take the same GPUs first."""
        if not (self.plan and self._can_promise(claim)):
            return None
        for other in self._line:
            assert other.standing
            if other.standing.want.candidates.isdisjoint(want.candidates):
                continue
            if other.key == claim.key:  # It keeps that place, or else the line moves up in ways unknown.
                return other.starts_by if _is_same(other, claim) else None
            if other.state == "waiting" and other.standing.places and not other.starts_by:
                return None
        waiting = usual_way(
            replace(claim, has_waited=True), way.allowance, way.places, way.lease.seconds or inf, self.config
        )
        slot = self._earliest(waiting, self._span(claim, waiting))
        return slot.start if slot else None

    def _can_promise(self, claim: Claim) -> bool:
        """A pod may be left to wait by itself, for a scheduler's queue or for an unseen autoscaler."""
        config, ask = self.config, claim.ask
        if isinstance(ask, OwnGpus) and (ask.is_queued or config.pools or may_grow(self.snapshot.fleet)):
            return False
        has_room = sum(other.key != claim.key for other in self._line) < config.max_waiting
        return claim.will_wait and has_room and self.snapshot.coverage == "all" and not config.pod.scheduler

    def _can_recall(self, claim: Claim, way: Way) -> bool:
        if not is_lender(way.allowance, self.config) or self.snapshot.coverage == "none":
            return False
        span = self._span(claim, way)

        def leaves_a_slot(table: Timetable, recall: Recall) -> bool:
            if not self.plan:
                return True
            ends = {("end", each.id): Slot(place.given_back(), recall.at) for each, place in recall.leaving}
            with self.plan.without(ends):
                for key, end in ends.items():
                    table.put(key, end)
                slot = table.slot_in(recall.place, span)
                for key in ends:
                    table.remove(key)
            return bool(slot and slot.start <= recall.at)

        def work_out(table: Timetable) -> bool:
            return any(
                leaves_a_slot(table, each) for each in self._recalls.options(way.places, way.allowance)
            )

        return self._in_table(way, ("recall", span), work_out)

    def _earliest(self, way: Way, span: Span) -> Slot | None:
        return self._in_table(way, ("earliest", span), lambda table: table.earliest(way.places, span))

    def _hold(self, claim: Claim) -> float:
        """GPUs that are held for a running server may be taken at the last moment."""
        return 0 if claim.has_spawn else self.config.hold_for

    def _span(self, claim: Claim, way: Way) -> Span:
        return way.span._replace(seconds=way.span.seconds + self._hold(claim))

    def _in_table(self, way: Way, question: Hashable, answer: Callable[[Timetable], Result]) -> Result:
        """Answers once for equal ways, with the GPUs of the way's bookings free."""

        def work_out() -> Result:
            if not (plan := self.plan):
                return answer(Timetable(self.snapshot.left, self.now))
            with plan.without(plan.slots_of(way.bookings)), self._ahead_of_line(plan, is_first):
                return answer(plan.table)

        is_first = way.lease.booked_until is not None
        return self._once((question, way.places, way.bookings, is_first), work_out)

    @contextmanager
    def _ahead_of_line(self, plan: Plan, is_first: bool) -> Iterator[None]:
        """A booking's members are decided before any room is kept for the line."""
        snapshot, freed = plan.snapshot, self._freed_from_line() if is_first else []
        plan.keep(freed)
        try:
            yield
        finally:
            plan.keep([place.given_back() for place in freed])
            plan.snapshot = snapshot

    def _freed_from_line(self) -> list[Place]:
        return [
            place.given_back() for claim in self._line if claim.standing for place in claim.standing.keeps
        ]

    def _once(self, key: Hashable, work_out: Callable[[], Result]) -> Result:
        if key not in self._known:
            self._known[key] = work_out()
        known: Result = self._known[key]
        return known

    @cached_property
    def _line(self) -> list[Claim]:
        return [claim for claim in self._claims.values() if claim.is_in_line and claim.standing]

    @cached_property
    def _recalls(self) -> Recalls:
        return Recalls(
            self._claims, self.plan.snapshot if self.plan else self.snapshot, self.config, self.now
        )


def _is_same(old: Claim, new: Claim) -> bool:
    if not (isinstance(old.ask, ChosenGpus) and isinstance(new.ask, ChosenGpus)):
        return False
    is_same_kind = replace(old.ask.request, wait=True) == replace(new.ask.request, wait=True)
    return is_same_kind and old.ask.terms == new.ask.terms
