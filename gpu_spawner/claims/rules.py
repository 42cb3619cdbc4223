"""`step`, which decides what becomes of each claim that waits. It has no clock and does no I/O.

The members of a booking come first, and so do owners for whom borrowers are being stopped. Then the line is
served in order of arrival. What is still idle after that may be borrowed. `turns.py` hands out the room.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache, cached_property

from gpu_spawner.admission.limits import Allowance, unlimited
from gpu_spawner.admission.verdicts import Refusal
from gpu_spawner.admission.wording import duration, gpus, kind_name
from gpu_spawner.claims.asks import Ask, ChosenGpus
from gpu_spawner.claims.bookings import NO_BOOKINGS, Calendar, Occurrence, under_booking
from gpu_spawner.claims.claim import NOWHERE, Claim, Standing, Transition, changed
from gpu_spawner.claims.counts import Claims, Held, with_promises
from gpu_spawner.claims.durations import duration_of
from gpu_spawner.claims.lending import is_lender, with_loans
from gpu_spawner.claims.standings import paying_for, standing_of, widest
from gpu_spawner.claims.turns import Turns, lands_unlike
from gpu_spawner.claims.ways import Way, booked_way, on_loan, usual_way
from gpu_spawner.cluster.room import Places
from gpu_spawner.cluster.snapshot import Snapshot, Want
from gpu_spawner.config.schema import GpuConfig

Allowances = Callable[[str], Allowance]
"""Gives a user's present limits, with nothing counted as held."""

LANDING_SECONDS = 3.0
"""A pod that has no node after this long is stuck, and not worth waiting for."""
_VACATING_SECONDS = 60
"""A booking's member waits this long for its GPUs to be given back, even without having asked to wait."""

_NOT_YOURS = Refusal(
    "limit", "Your groups have changed, and with them the GPUs that you may have.", "Start again."
)
_GONE = Refusal("impossible", "No node offers such GPUs at the moment.")
_MAY_BORROW = "You can borrow another group's idle one, if you agree that they may take it back."


def step(
    claims: Claims,
    snapshot: Snapshot,
    allowances: Allowances,
    config: GpuConfig,
    now: float,
    calendar: Calendar = NO_BOOKINGS,
) -> tuple[dict[str, Claim], list[Transition]]:
    """Returns the claims that have not ended, and each change. `snapshot` does not count the claims."""
    line = [claim for claim in claims.values() if claim.state in ("waiting", "held") or claim.is_in_line]
    line.sort(
        key=lambda claim: (
            claim.state != "held",
            not claim.is_recalling,
            not claim.has_waited,
            claim.joined_at,
        )
    )
    decided = {
        claim.id: replace(claim, state="ended")
        for claim in claims.values()
        if claim.state == "stopping" and not claim.pod and claim.id not in snapshot.counted
    }
    recalled: dict[str, float] = {}
    if line:
        one_pass = _Pass(claims, snapshot, allowances, config, calendar, now)
        decided |= one_pass.decide(line)
        recalled = one_pass.turns.recalls.times
    for claim in claims.values():
        if claim.recalled_at != recalled.get(claim.id) and claim.state != "stopping":
            decided[claim.id] = replace(decided.get(claim.id, claim), recalled_at=recalled.get(claim.id))
    transitions = [Transition(claims[key], each) for key, each in decided.items() if each is not claims[key]]
    after = dict(claims)
    for _, claim in transitions:
        if claim.state == "ended":
            del after[claim.id]
        else:
            after[claim.id] = claim
    return after, transitions


def is_settled(claims: Iterable[Claim], ask: Ask, now: float) -> bool:
    """Whether the claims of another shape have reached their nodes, and stopped servers have left theirs.

    Where a claim will land is a guess. Among equal requests a wrong guess changes no verdict. Among unequal
    ones it can: a 1-GPU pod may land on the only node that had 2 GPUs free. And KubeSpawner's watch may show
    a pod's end before ours does, which a user who starts again at once would meet.
    """
    moving = (claim for claim in claims if now < claim.moved_at + LANDING_SECONDS)
    return not any(claim.state == "stopping" or lands_unlike(claim, ask) for claim in moving)


def why_not_join(claim: Claim, refusal: Refusal, claims: Claims, config: GpuConfig) -> Refusal | None:
    """Returns None if a claim that met this refusal may wait in line instead."""
    if not claim.will_wait:
        return refusal
    waiting = sum(other.is_in_line for other in claims.values())
    if claim.has_waited or (waiting < config.max_waiting and (claim.may_linger or claim.is_change)):
        return None
    why = f"The line is full, with {waiting} waiting." if config.max_waiting else "This hub has no line."
    return Refusal("line_full", f"{refusal.cause} {why}", refusal.instead)


def takes_place_of(old: Claim, new: Claim, snapshot: Snapshot, config: GpuConfig) -> bool:
    """Whether a new start asks for what the same server was waiting for, in the same words or not."""
    if not (old.ask and new.ask and old.gpus == new.gpus):
        return False
    if isinstance(old.ask, ChosenGpus) and isinstance(new.ask, ChosenGpus):
        if replace(old.ask.request, wait=True) == replace(new.ask.request, wait=True):
            return True
    elif old.ask == new.ask:
        return True
    before, now = (ask.want(snapshot, config, unlimited(config)).candidates for ask in (old.ask, new.ask))
    return bool(now) and now <= before


class _Pass:
    """One pass along the line."""

    def __init__(
        self,
        claims: Claims,
        snapshot: Snapshot,
        allowances: Allowances,
        config: GpuConfig,
        calendar: Calendar,
        now: float,
    ) -> None:
        self._allowances, self._config, self._calendar, self._now = cache(allowances), config, calendar, now
        self._claims, self._passed = claims, list[Claim]()
        self._ahead_for_quota: Counter[str] = Counter()
        self._ahead_in_booking: Counter[Occurrence] = Counter()
        self._borrowers: list[tuple[Claim, Way, Standing]] = []
        restored = (claim for claim in claims.values() if claim.starts_on and not claim.standing)
        claims = {**claims, **{claim.id: self._with_standing(claim, snapshot) for claim in restored}}
        self.turns = Turns(claims, snapshot, config, calendar, now)

    def decide(self, line: Sequence[Claim]) -> dict[str, Claim]:
        decided = {claim.id: claim.ended(why) for claim in line if (why := self._why_too_late(claim))}
        for claim in line:
            if claim.id in decided:
                self._note(decided[claim.id])
            elif not claim.quota and (booked := self._under_booking(claim)):
                decided[claim.id] = self._note(booked)
        for is_last in (False, True):
            for claim in line:
                if claim.id not in decided and self._is_new_borrower(claim) == is_last:
                    decided[claim.id] = self._note(self._decide(claim))
            while self._borrowers:
                claim, way, standing = self._borrowers.pop(0)
                decided[claim.id] = self.turns.take(claim, way, standing) or decided[claim.id]
        return decided

    @property
    def _snapshot(self) -> Snapshot:
        return self.turns.snapshot

    def _is_new_borrower(self, claim: Claim) -> bool:
        is_new = bool(claim.ask and claim.ask.terms.borrow and not claim.has_waited)
        return is_new and not is_lender(self._allowances(claim.user), self._config)

    def _note(self, claim: Claim) -> Claim:
        self._passed.append(claim)
        if (plan := self.turns.plan) and (claim.state == "ended" or not claim.starts_on):
            plan.begin(claim)
        return claim

    def _with_standing(self, claim: Claim, snapshot: Snapshot) -> Claim:
        """After a restart of the hub, only a slot's time and node are known."""
        snapshot = with_promises(snapshot, self._claims)
        allowance = paying_for(claim, self._allowances(claim.user), lambda each: each, snapshot, self._config)
        if isinstance(allowance, Refusal) or isinstance(way := self._usual_way(claim, allowance), Refusal):
            return claim
        standing = standing_of(claim, allowance, snapshot, self._config)
        hold = self._config.hold_for * claim.is_change
        span = way.span._replace(seconds=way.span.seconds + hold)
        through = (claim.held_until or 0) - self._config.hold_for + span.seconds
        return replace(claim, standing=standing and replace(standing, span=span, held_through=through))

    def _decide(self, claim: Claim) -> Claim:
        if isinstance(allowance := self._allowance_of(claim), Refusal):
            return claim.ended(allowance)
        if claim.quota:
            return self._await_quota(claim, claim.quota, allowance)
        claim = changed(claim, account=allowance.account)
        if isinstance(way := self._usual_way(claim, allowance), Refusal):
            return claim.ended(self._with_hint_of_booking(way, allowance))
        return (self._go_on if claim.has_waited else self._arrive)(claim, way)

    def _await_quota(self, claim: Claim, quota: str, allowance: Allowance) -> Claim:
        """Its pod is built already, so it cannot change to other GPUs if its user's rights have shrunk."""
        assert claim.standing
        assert claim.granted
        assert claim.ask
        allowance, grant = widest(claim.ask, allowance, self._config), claim.granted.grant
        if claim.lease and self._now < (claim.lease.booked_until or 0):
            allowance = Allowance(reservations=allowance.reservations)
        if cause := allowance.why_not(claim.gpus):
            return claim.ended(Refusal("limit", cause))
        is_barred = grant.gpu and not (
            allowance.allows_mode(grant.gpu.mode)
            and grant.gpu.model in allowance.allowed_models(self._snapshot.models | {grant.gpu.model})
        )
        if is_barred or not grant.reservations <= allowance.reservations:
            return claim.ended(_NOT_YOURS)
        self._ahead_for_quota[quota] += 1
        return changed(claim, standing=replace(claim.standing, number=self._ahead_for_quota[quota]))

    def _why_too_late(self, claim: Claim) -> Refusal | None:
        what = claim.standing.want.what if claim.standing else gpus(claim.gpus)
        if claim.state == "held" and not claim.has_spawn:
            if claim.is_switching or self._now < (claim.held_until or 0):
                return None
            held = duration(self._config.hold_for)
            cause = f"Your turn for {what} came, and passed to the next in line after {held}."
            return Refusal("timed_out", cause, "You can join the line again.")
        if (
            claim.is_change
            or not claim.is_in_line
            or self._now < max(claim.deadline or 0, claim.held_until or 0)
        ):
            return None
        longest = duration((claim.deadline or 0) - claim.joined_at)
        why = claim.standing.why if claim.standing else ""
        cause = f"You waited {longest} for {what}, which is the longest that this hub allows. {why}"
        return Refusal("timed_out", cause.strip(), "Try again later.")

    def _allowance_of(self, claim: Claim) -> Allowance | Refusal:
        """Counts the claims that are ahead in line. So if a limit is lowered, the latest ones end."""

        def with_held(allowance: Allowance) -> Allowance:
            if allowance.most is None:
                return allowance
            while self._passed:
                self._held.add(self._passed.pop())
            return self._held.against(allowance, claim.user, claim.server)

        return paying_for(claim, self._allowances(claim.user), with_held, self._snapshot, self._config)

    @cached_property
    def _held(self) -> Held:
        return Held(claim for claim in self._claims.values() if claim.state not in ("waiting", "held"))

    def _usual_way(self, claim: Claim, allowance: Allowance) -> Way | Refusal:
        """Its places are left for the caller to fill in."""
        assert claim.ask
        if cause := allowance.why_not(claim.gpus):
            return Refusal("limit", cause)
        if isinstance(seconds := duration_of(claim.ask.terms.duration, allowance), Refusal):
            return seconds
        return usual_way(claim, allowance, NOWHERE, seconds, self._config)

    def _in(self, places: Places, way: Way, claim: Claim) -> Way:
        """A member who comes early may stay on into their booking."""
        coming = self._calendar.of_member(way.allowance.groups, self._now) if self.turns.plan else ()
        open_to_it = (each for each in coming if each.start > self._now and self._has_room(each, claim))
        return way._replace(places=places, bookings=tuple(each.booking for each in open_to_it))

    def _arrive(self, claim: Claim, way: Way) -> Claim:
        assert claim.ask
        turns, config, usual = self.turns, self._config, way.allowance
        if turns.plan or not claim.has_spawn or usual.reservations:
            way = self._in(claim.ask.want(self._snapshot, config, usual).places, way, claim)
        if claim.may_linger and not claim.is_switching and turns.recall_for(claim, way):
            return self._go_on(self._made_to_wait(claim), way)
        verdict = turns.arrive(claim, way)
        if isinstance(verdict, Refusal) and (lent := with_loans(usual, config)):
            loan = on_loan(way, lent, claim.ask.want(self._snapshot, config, lent).places, self._now)
            if claim.ask.terms.borrow:
                verdict = turns.arrive(claim, loan)
            elif turns.could_take(claim, loan):
                verdict = replace(verdict, instead=f"{_MAY_BORROW} {verdict.instead}".strip())
        if isinstance(verdict, Claim) and claim.has_spawn:
            return verdict
        if isinstance(verdict, Claim):
            held = replace(claim, state="held", held_until=self._now + config.hold_for, has_waited=True)
            return self._go_on(held, self._as_usual(held, usual))
        if not (verdict.is_worth_waiting_for or verdict.reason == "out_of_service"):
            return claim.ended(self._with_hint_of_booking(verdict, usual))
        if refusal := why_not_join(claim, verdict, self._claims, config):
            return claim.ended(self._with_hint_of_booking(refusal, usual))
        waiting = replace(claim, has_waited=True)
        return self._go_on(waiting, self._as_usual(waiting, usual))

    def _as_usual(self, claim: Claim, allowance: Allowance) -> Way:
        way = self._usual_way(claim, allowance)
        assert isinstance(way, Way)
        return way

    def _made_to_wait(self, claim: Claim) -> Claim:
        """Room is being made for it, so it waits though it has not asked to, and though the line is full."""
        deadline = claim.deadline or (None if claim.is_change else self._now + self._config.max_wait)
        return changed(claim, has_waited=True, deadline=deadline)

    def _go_on(self, claim: Claim, way: Way) -> Claim:
        assert claim.ask
        turns, widened = self.turns, widest(claim.ask, way.allowance, self._config)
        if not (standing := standing_of(claim, way.allowance, self._snapshot, self._config)):
            return claim.ended(turns.why_not(claim, way._replace(allowance=widened)) or _GONE)
        way = self._in(standing.places, way, claim)
        if taken := turns.take(claim, way, standing):
            return taken
        if widened is not way.allowance:
            self._borrowers.append((claim, on_loan(way, widened, standing.want.places, self._now), standing))
        return turns.wait(claim, way, standing)

    def _under_booking(self, claim: Claim) -> Claim | None:
        """Returns None unless a booking decides the claim."""
        if not (self.turns.plan and self.turns.plan.occurrences):
            return None
        for occurrence in self._calendar.of_member(self._allowances(claim.user).groups, self._now):
            is_in_time = claim.will_wait and occurrence.start < (claim.deadline or occurrence.end)
            if (occurrence.start <= self._now or is_in_time) and (decided := self._book(claim, occurrence)):
                return decided
        return None

    def _book(self, claim: Claim, occurrence: Occurrence) -> Claim | None:
        turns, ask, config, snapshot = self.turns, claim.ask, self._config, self._snapshot
        assert ask
        assert turns.plan
        if isinstance(usual := self._allowance_of(claim), Refusal) or not self._is_within(occurrence, claim):
            return None
        allowance = under_booking(usual, turns.plan.stock(occurrence.booking))
        if not (want := ask.want(snapshot, config, allowance)).places:
            return None
        own = self._usual_way(claim, usual)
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
                and turns.is_due_soon(claim, way, _VACATING_SECONDS)
            ):
                return self._await_booking(self._made_to_wait(claim), occurrence, want, why)
        if is_usual:
            return None
        if refusal := why_not_join(claim, Refusal("taken", why), self._claims, config):
            return claim.ended(refusal)
        return self._await_booking(claim, occurrence, want, why)

    def _await_booking(self, claim: Claim, occurrence: Occurrence, want: Want, why: str) -> Claim:
        """It keeps no room, because the booking does."""
        self._ahead_in_booking[occurrence] += claim.gpus
        standing = Standing(self._ahead_in_booking[occurrence], want, why)
        is_certain = occurrence.start > self._now and standing.number <= occurrence.booking.count
        starts_by = occurrence.start if is_certain else None
        times = {"held_until": None, "starts_by": starts_by, "starts_on": None}
        return changed(claim, state="waiting", has_waited=True, standing=standing, **times)

    def _others_in(self, occurrence: Occurrence, claim: Claim) -> list[tuple[Claim, int]]:
        assert self.turns.plan
        return [each for each in self.turns.plan.members_in(occurrence) if each[0].key != claim.key]

    def _is_within(self, occurrence: Occurrence, claim: Claim) -> bool:
        own = sum(count for other, count in self._others_in(occurrence, claim) if other.user == claim.user)
        return own + claim.gpus <= occurrence.booking.per_user

    def _has_room(self, occurrence: Occurrence, claim: Claim) -> bool:
        used = sum(count for _, count in self._others_in(occurrence, claim))
        return used + claim.gpus <= occurrence.booking.count and self._is_within(occurrence, claim)

    def _with_hint_of_booking(self, refusal: Refusal, allowance: Allowance) -> Refusal:
        starts = (each.start for each in self._calendar.of_member(allowance.groups, self._now))
        if not (start := next((start for start in starts if start > self._now), None)):
            return refusal
        hint = f"Your group's next booking begins in {duration(start - self._now)}."
        return replace(refusal, instead=f"{refusal.instead} {hint}".strip())


def waiting_for_quota(claim: Claim, quota: str, why: str) -> Claim:
    assert claim.granted
    grant = claim.granted.grant
    want = Want(gpus(grant.count, kind_name(grant.gpu) if grant.gpu else ""))
    return replace(claim, quota=quota, has_waited=True, held_until=None, standing=Standing(0, want, why))
