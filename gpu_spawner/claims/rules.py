"""`step`, which decides what becomes of each claim that waits. It has no clock and does no I/O.

The members of a booking come first (`members.py`), and so do owners for whom borrowers are being stopped.
Then the line is served in order of arrival. What is still idle after that may be borrowed. `turns.py` hands
out the room.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, cached_property

from gpu_spawner.admission.limits import Allowance
from gpu_spawner.admission.verdicts import Refusal
from gpu_spawner.admission.wording import duration, gpus
from gpu_spawner.claims.bookings import NO_BOOKINGS, Calendar
from gpu_spawner.claims.claim import NOWHERE, Claim, Standing, Transition, changed
from gpu_spawner.claims.counts import Claims, Held, with_promises
from gpu_spawner.claims.durations import duration_of
from gpu_spawner.claims.joining import made_to_wait, why_not_join
from gpu_spawner.claims.lending import is_lender, with_loans
from gpu_spawner.claims.members import Members
from gpu_spawner.claims.standings import paying_for, standing_of, widest
from gpu_spawner.claims.turns import Turns
from gpu_spawner.claims.ways import Way, on_loan, usual_way
from gpu_spawner.cluster.room import Places
from gpu_spawner.cluster.snapshot import Snapshot
from gpu_spawner.config.schema import GpuConfig

Allowances = Callable[[str], Allowance]
"""Gives a user's present limits, with nothing counted as held."""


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
    recalling = [claim for claim in line if claim.is_recalling]
    line.sort(
        key=lambda claim: (
            claim.state != "held",
            not (claim.is_recalling or any(_is_due_before(claim, owner) for owner in recalling)),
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


def _is_due_before(claim: Claim, owner: Claim) -> bool:
    """An owner who recalls borrowers goes first, but not into a slot that was promised on that node."""
    nodes = (place.node.name for place in owner.standing.keeps) if owner.standing else ()
    return claim.starts_on in nodes and (claim.starts_by or 0) <= (owner.starts_by or 0)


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
        self._allowances, self._config, self._now = cache(allowances), config, now
        self._claims, self._passed = claims, list[Claim]()
        self._ahead_for_quota: Counter[str] = Counter()
        self._borrowers: list[tuple[Claim, Way, Standing]] = []
        restored = (claim for claim in claims.values() if claim.starts_on and not claim.standing)
        claims = {**claims, **{claim.id: self._with_standing(claim, snapshot) for claim in restored}}
        self.turns = Turns(claims, snapshot, config, calendar, now)
        self._members = Members(self.turns, self._claims, config, calendar, now)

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
            return claim.ended(self._members.with_hint(way, allowance))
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
        return way._replace(places=places, bookings=self._members.may_stay_into(claim, way.allowance))

    def _arrive(self, claim: Claim, way: Way) -> Claim:
        assert claim.ask
        turns, config, usual = self.turns, self._config, way.allowance
        if turns.plan or not claim.has_spawn or usual.reservations:
            way = self._in(claim.ask.want(self._snapshot, config, usual).places, way, claim)
        if claim.may_linger and not claim.is_switching and turns.recall_for(claim, way):
            waiting = made_to_wait(claim, config, self._now)
            return self._go_on(waiting, self._as_usual(waiting, usual))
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
            return claim.ended(self._members.with_hint(verdict, usual))
        if refusal := why_not_join(claim, verdict, self._claims, config):
            return claim.ended(self._members.with_hint(refusal, usual))
        waiting = replace(claim, has_waited=True)
        return self._go_on(waiting, self._as_usual(waiting, usual))

    def _as_usual(self, claim: Claim, allowance: Allowance) -> Way:
        way = self._usual_way(claim, allowance)
        assert isinstance(way, Way)
        return way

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
        due = self._members.due_for(claim, self._allowances(claim.user))
        if not due or isinstance(usual := self._allowance_of(claim), Refusal):
            return None
        own = self._usual_way(claim, usual)
        return next(filter(None, (self._members.decide(claim, each, usual, own) for each in due)), None)
