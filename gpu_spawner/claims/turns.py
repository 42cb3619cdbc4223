"""Hands out room during one pass along the line. Each claim gets what those before it have left.

A waiter that cannot start gets a slot in the plan, if the servers in its way have end times. Otherwise what
it needs is kept on the one node that is closest to fitting it. That node may never empty, though, so such a
waiter keeps room on more and more nodes as its deadline nears, and small requests cannot starve it.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property
from math import inf

from gpu_spawner.admission.steering import steered
from gpu_spawner.admission.verdicts import Refusal
from gpu_spawner.admission.wording import exact_duration
from gpu_spawner.claims.asks import Ask, Granted
from gpu_spawner.claims.bookings import Calendar
from gpu_spawner.claims.claim import Claim, ServerKey, Standing, changed
from gpu_spawner.claims.counts import Claims, lingering, running_places, with_promises
from gpu_spawner.claims.durations import round_down, without_turnover
from gpu_spawner.claims.lending import Recall, Recalls, is_lender
from gpu_spawner.claims.plan import SOON_SECONDS, Plan, needs_plan
from gpu_spawner.claims.timetable import Slot, Span
from gpu_spawner.claims.ways import Way
from gpu_spawner.cluster.lease import End, Lease
from gpu_spawner.cluster.room import Place
from gpu_spawner.cluster.snapshot import Promise, Snapshot, Want
from gpu_spawner.config.schema import GpuConfig

TURN_SECONDS = 0.6
"""The longest that a claim waits for unequal ones to reach their nodes."""
MOST_TURNS = 8
"""A step grants no more than this many claims from the line, so that it never holds the hub up for long."""
_HANDOVER_SECONDS = 120
"""An owner's wait lasts at least this much longer than the borrowers' warning."""

_TOO_MANY = Refusal("line_full", "Too many servers are waiting for GPUs. Try again in a few minutes.")
_RECALLING = "Your group's GPUs are on loan, and are being taken back."


def lands_unlike(claim: Claim, ask: Ask) -> bool:
    return claim.state in ("starting", "pending") and claim.ask != ask


class Turns:
    def __init__(
        self, claims: Claims, snapshot: Snapshot, config: GpuConfig, calendar: Calendar, now: float
    ) -> None:
        self._claims, self._config, self._now = claims, config, now
        self.snapshot = with_promises(snapshot, claims)
        self._room = self.snapshot.left
        has_plan = needs_plan(claims, calendar, now)
        self.plan = Plan(claims, self.snapshot, config, calendar, now) if has_plan else None
        self.recalls = Recalls(claims, self.snapshot, config, now)
        self._sure_from: dict[str, float] = {}
        """By node, when the borrowers that are being stopped would have ended. They are spared if their owner
        gets other GPUs or leaves the line, so no new promise counts on their room until then."""
        self._ahead: Counter[Want] = Counter()
        self._without_slot: set[Want] = set()
        self._landing = [claim for claim in claims.values() if now < claim.moved_at + TURN_SECONDS]
        self._turns = 0

    def arrive(self, claim: Claim, way: Way) -> Claim | Refusal:
        """Judges a new claim. One that has no spawn is returned as it came, if it could be granted."""
        with self._seen_by(claim, way):
            slot = self._slot_now(claim, way)
            verdict, place = self._judge(claim, way, slot)
            if isinstance(verdict, Refusal):
                return self._explained(verdict, way) if verdict.is_worth_waiting_for and not slot else verdict
            if not claim.has_spawn:
                return claim
            lease = self._lease_in(place, way)
        grant = verdict.grant
        if (grant.starts_machine or grant.queue) and not grant.is_sites_own and not claim.may_linger:
            return _TOO_MANY
        return self._start(claim, verdict, place, way._replace(lease=lease))

    def take(self, claim: Claim, way: Way, standing: Standing) -> Claim | None:
        """Starts a claim that has waited, or holds its GPUs. It returns None if they are not free."""
        best = self._room.best(way.places)
        if self.snapshot.coverage == "none" or not (claim.is_change or (best and self._room.fits(best))):
            return None
        with self._seen_by(claim, way):
            if not (slot := self._slot_now(claim, way) or self._slot_by_swap(claim, way)):
                return None
            if claim.has_spawn:
                if not self._may_go(claim, way):
                    return None
                verdict, place = self._judge(claim, way, slot)
                lease = self._lease_in(place, way)
        if not claim.has_spawn:
            return self._hold(claim, way, standing, slot)
        if isinstance(verdict, Refusal):
            return None
        self._turns += 1
        return self._start(claim, verdict, place, way._replace(lease=lease))

    def wait(self, claim: Claim, way: Way, standing: Standing) -> Claim:
        """Sets room aside for a claim that cannot start now."""
        span, is_blind = self._span(claim, way), self.snapshot.coverage == "none"
        old = self.plan.begin(claim) if self.plan else None
        standing = replace(standing, number=1 + self._rivals_of(standing.want), span=span, keeps=(), note="")
        if not is_blind:  # Nobody loses a turn without current counts.
            claim = changed(claim, state="waiting", held_until=None)
        slot = old if is_blind else self._plan_slot(claim, standing, old)
        if recall := None if is_blind else self.recall_for(claim, way, slot.start if slot else inf):
            return self._recall(claim, recall, standing)
        if slot and self.plan:
            self.plan.table.put(claim.id, slot)
            cut = slot.end if slot.end < slot.start + span.seconds else inf
            standing = replace(standing, span=span._replace(enough_until=cut))
        else:
            standing = replace(standing, keeps=self._keep(claim, standing))
            self._without_slot |= {standing.want} if standing.places else set()
        self._ahead[standing.want] += 1
        starts_by, starts_on = (slot.start, slot.place.node.name) if slot else (None, None)
        return changed(claim, standing=standing, starts_by=starts_by, starts_on=starts_on)

    def recall_for(self, claim: Claim, way: Way, before: float = inf) -> Recall | None:
        """Finds the borrowers that an owner would displace, if that gets it started before this time."""
        if not is_lender(way.allowance, self._config) or self.snapshot.coverage == "none":
            return None
        with self._seen_by(claim, way):
            if self._slot_now(claim, way):
                return None
            # What is free is of no use to the owner if it is another's whose turn has come.
            with self._room.keeping(self.plan.table.out_of_reach(self._now) if self.plan else ()):
                options = self.recalls.options(way.places, way.allowance)
            return next((e for e in options if e.at < before and self._leaves_a_slot(e, claim, way)), None)

    def is_due_soon(self, claim: Claim, way: Way, seconds: float) -> bool:
        assert self.plan
        with self._seen_by(claim, way):
            slot = self.plan.table.earliest(way.places, self._span(claim, way))
        return bool(slot and slot.start <= self._now + seconds)

    def why_not(self, claim: Claim, way: Way) -> Refusal | None:
        verdict, _ = self._judge(claim, way, None)
        return verdict if isinstance(verdict, Refusal) else None

    def could_take(self, claim: Claim, way: Way) -> bool:
        with self._seen_by(claim, way):
            return self._slot_now(claim, way) is not None

    @contextmanager
    def _seen_by(self, claim: Claim, way: Way | None = None) -> Iterator[None]:
        """Frees what is set aside for this claim, and the room of the pod that it would replace."""
        with ExitStack() as stack:
            if own := self._own_place(claim):
                stack.callback(self._touch, own)
                stack.enter_context(self._room.keeping([own.given_back()]))
                self._touch(own)
            if (plan := self.plan) and way:
                ends = plan.ends_of(claim.key) if own else []
                stack.enter_context(plan.without([claim.id, *ends, *plan.slots_of(way.bookings)]))
            yield

    def _judge(self, claim: Claim, way: Way, slot: Slot | None) -> tuple[Granted | Refusal, Place | None]:
        """Returns the verdict, and the place where the pod fits best."""
        assert claim.ask
        room, until = self._room, slot.end if slot else self._now + self._span(claim, way).seconds
        with room.keeping(self.plan.table.out_of_reach(until) if self.plan else ()):
            verdict = claim.ask.judge(self.snapshot.continued(None, self._ahead), self._config, way.allowance)
            place = room.best(verdict.grant.places) if isinstance(verdict, Granted) else None
            return verdict, place if place and room.fits(place) else None

    def _touch(self, place: Place) -> None:
        if self.plan:
            self.plan.table.touch(place.node.name)

    def _own_place(self, claim: Claim) -> Place | None:
        return self._running_places.get(claim.key) if claim.is_change and not claim.has_spawn else None

    @cached_property
    def _running_places(self) -> dict[ServerKey, Place]:
        changing = {claim.key for claim in self._claims.values() if claim.is_change}
        return running_places(self.snapshot, [c for c in self._claims.values() if c.key in changing])

    def _span(self, claim: Claim, way: Way) -> Span:
        """A change may take the GPUs that are held for it at the last moment.

        What is held or promised stays enough, even if the booking that cut it short now has other GPUs.
        """
        span, before = way.span, self._claims[claim.id]
        if before.starts_on and (had := before.standing):
            until = had.held_through if before.state == "held" else had.span.enough_until
            span = span._replace(enough_until=min(span.enough_until, until))
        if claim.has_spawn or not claim.is_change:
            return span
        hold = max(0, claim.held_until - self._now) if claim.held_until else self._config.hold_for
        return span._replace(seconds=span.seconds + hold)

    def _slot_now(self, claim: Claim, way: Way) -> Slot | None:
        if self.plan:
            return self.plan.table.slot_now(way.places, self._span(claim, way))
        place = self._room.best(way.places)
        return Slot(place, self._now) if place and self._room.fits(place) else None

    def _slot_by_swap(self, claim: Claim, way: Way) -> Slot | None:
        place = self._room.best(way.places)
        if not (self.plan and place and self._room.fits(place)) or way.lease.borrowed_at:
            return None
        return self.plan.swap(way.places, self._span(claim, way), self._now + 1e-3)

    def _plan_slot(self, claim: Claim, standing: Standing, old: Slot | None) -> Slot | None:
        """A waiter's time is unknown if that of someone ahead is, who would take the same GPUs first."""
        is_behind_unknown = any(self._are_rivals(other, standing.want) for other in self._without_slot)
        if not self.plan or self.snapshot.coverage != "all" or is_behind_unknown:
            return None
        table, places, span = self.plan.table, standing.places, standing.span

        def not_before(place: Place) -> float:
            is_same = old and old.place.node.name == place.node.name
            return min(self._sure_from.get(place.node.name, 0), old.start if old and is_same else inf)

        def first_in(some: Iterable[Place], *others: Slot | None) -> Slot | None:
            slots = (table.slot_in(place, span, not_before(place)) for place in some)
            return min(filter(None, (*slots, *others)), key=lambda each: each.start, default=None)

        slot = first_in(places.on(old.place.node.name) if old else (), table.earliest(places, span))
        if not (self._sure_from or claim.is_recalling):  # A swap could move others into the recalled room.
            return self.plan.swap(places, span, slot.start if slot else inf) or slot
        return first_in(places) if slot and slot.start < not_before(slot.place) else slot

    def _keep(self, claim: Claim, standing: Standing) -> tuple[Place, ...]:
        nodes = 1 if claim.state == "held" else self._nodes_for(claim)
        with self._seen_by(claim):
            place = self._room.best(standing.places)
            keeps = [place] if place and nodes else []
            if place and nodes > 1 and not self._ahead[standing.want]:
                keeps += self._room.next_best(standing.places, nodes - 1, place.node)
        keeps = [each.beyond(self._own_place(claim)) for each in keeps]
        for each in keeps:
            self._room.keep(each)
            self._touch(each)
        return tuple(keeps)

    def _nodes_for(self, claim: Claim) -> int:
        """On how many nodes it keeps room: two with half of its wait left, three with a third, and so on.

        A wait that has no end would keep GPUs idle for ever. It takes turns instead: for `max_wait` it keeps
        room as any other does, and for as long again it keeps none.
        """
        longest = self._config.max_wait
        if not claim.is_change:
            return max(1, int(longest / max(1, (claim.deadline or 0) - self._now)))
        left = longest - (self._now - claim.joined_at) % (2 * longest)
        return max(1, int(longest / max(1, left))) if left > 0 else 0

    def _rivals_of(self, want: Want) -> int:
        return sum(count for other, count in self._ahead.items() if self._are_rivals(other, want))

    def _are_rivals(self, other: Want, want: Want) -> bool:
        """Whether both wait for any of the same GPUs. While there are none, their names decide."""
        return not other.candidates.isdisjoint(want.candidates) or (
            not want.candidates and other.what == want.what
        )

    def _hold(self, claim: Claim, way: Way, standing: Standing, slot: Slot) -> Claim:
        held_until = claim.held_until or self._now + self._config.hold_for
        claim = changed(claim, state="held", held_until=held_until, groups=way.allowance.groups)
        standing = replace(standing, number=1 + self._rivals_of(standing.want), keeps=(), note="")
        self._ahead[standing.want] += 1
        if self.plan:
            self.plan.begin(claim)
            self.plan.hold(claim, slot)
            self.plan.book_again()
            standing = replace(standing, held_through=slot.end)
        else:
            self._room.keep(kept := slot.place.beyond(self._own_place(claim)))
            standing = replace(standing, keeps=(kept,))
        node = slot.place.node.name if self.plan else None
        return changed(claim, standing=standing, starts_by=None, starts_on=node)

    def _leaves_a_slot(self, recall: Recall, claim: Claim, way: Way) -> bool:
        """Nobody is stopped for an owner whom a booking or an earlier owner would keep out anyway."""
        if not (plan := self.plan):
            return True
        with plan.without(("end", each.id) for each, _ in recall.leaving):
            for each, place in recall.leaving:
                plan.table.put(("end", each.id), Slot(place, recall.at, is_freed=True))
            slot = plan.table.slot_in(recall.place, self._span(claim, way))
            for each, _ in recall.leaving:
                plan.table.remove(("end", each.id))
        return bool(slot and slot.start <= recall.at)

    def _recall(self, claim: Claim, recall: Recall, standing: Standing) -> Claim:
        self.recalls.take(recall)
        self._room.keep(kept := recall.place.beyond(self._own_place(claim)))
        self._touch(kept)
        if self.plan:
            node = recall.place.node.name
            for each, place in recall.leaving:
                own = self.plan.table.slots.get(("end", each.id))
                self._sure_from[node] = max(self._sure_from.get(node, 0), own.start if own else inf)
                self.plan.table.put(("end", each.id), Slot(place, recall.at, is_freed=True))
            if (end := recall.at + standing.span.seconds) < inf:
                self.plan.table.put(("end", claim.id), Slot(kept, end, is_freed=True))
        self._ahead[standing.want] += 1
        deadline = claim.deadline
        if deadline and recall.at > self._now + SOON_SECONDS:
            deadline = max(deadline, recall.at + _HANDOVER_SECONDS)
        standing = replace(standing, keeps=(kept,), note=_RECALLING)
        return changed(claim, standing=standing, starts_by=recall.at, starts_on=None, deadline=deadline)

    def _explained(self, refusal: Refusal, way: Way) -> Refusal:
        """Says so if GPUs are idle, but needed too soon or booked."""
        if not ((plan := self.plan) and (idle := list(self._room.fitting(way.places)))):
            return refusal
        until = plan.table.closes_at(place := max(idle, key=plan.table.closes_at))
        is_booked, seconds = plan.booking_at(until, place), round_down(without_turnover(until - self._now))
        if not seconds:
            cause = "The GPUs of this kind that are not in use are booked for a group."
            return replace(refusal, reason="booked", why=cause) if is_booked else refusal
        why = "a booking begins" if is_booked else "someone in line needs them"
        cause = f"These GPUs are free now for up to {exact_duration(seconds)}, and then {why}."
        instead = f"Ask for a shorter time. {refusal.instead * refusal.names_other_gpus}".strip()
        return replace(refusal, reason="booked" if is_booked else "taken", why=cause, instead=instead)

    def _may_go(self, claim: Claim, way: Way) -> bool:
        """A claim lets those that were granted just before it land first: see `is_settled`."""
        assert claim.ask
        return self._turns < MOST_TURNS and not any(
            lands_unlike(other, claim.ask) and other.node in way.places.preferences for other in self._landing
        )

    def _start(self, claim: Claim, granted: Granted, place: Place | None, way: Way) -> Claim:
        config, grant = self._config, granted.grant
        if place:
            self._room.promise(place)
            self._touch(place)
        node = place.node.name if place else None
        if claim.is_change:  # It may yet meet a quota, which can be waited for only on the progress page.
            claim = replace(claim, deadline=self._now + config.max_wait)
        deadline = self._deadline_of_pod(claim)
        started = replace(
            claim,
            state="starting",
            is_change=False,
            deadline=deadline,
            held_until=self._now + config.hold_for if claim.has_waited else None,
            standing=None,
            starts_by=None,
            starts_on=None,
            granted=granted._replace(grant=steered(grant, place, self.snapshot)),
            lease=way.lease,
            account=way.lease.account,
            groups=way.allowance.groups,
            is_slow=claim.may_linger and bool(deadline or grant.startup_seconds),
            demand=granted.demand,
            node=node,
            moved_at=self._now,
        )
        self.snapshot = self.snapshot.continued(Promise(granted.demand, node), {})
        self._landing.append(started)
        if self.plan:
            self.plan.start(started)
        return started

    def _lease_in(self, place: Place | None, way: Way) -> Lease:
        """A server that is slow to start loses time, so that a booking or those ahead are not late."""
        if not ((plan := self.plan) and place):
            return way.lease
        until = plan.table.closes_at(place)
        if until in plan.table.booking_starts and plan.booking_at(until, place):
            end = End(until, "booking")
        elif self._now < until < inf and (self._ahead or until < self._now + way.span.seconds):
            end = End(until, "waiter")
        else:
            return way.lease
        return replace(way.lease, latest_end=min(way.lease.latest_end or end, end, key=lambda each: each.at))

    def _deadline_of_pod(self, claim: Claim) -> float | None:
        """The pod may yet wait: in a scheduler's queue, or for a GPU that was not known to be taken."""
        config = self._config
        if not claim.may_linger:
            return None
        if config.pod.scheduler:
            return self._now + config.max_wait
        if claim.deadline and not claim.has_waited and lingering(self._claims.values()) >= config.max_waiting:
            return None
        return claim.deadline
