"""The only writer of the claims. It calls `step` after each event, and as time passes."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from math import inf
from typing import NamedTuple

from gpu_spawner.admission.limits import Allowance
from gpu_spawner.admission.verdicts import Refusal
from gpu_spawner.claims import joining, rules
from gpu_spawner.claims.asks import Ask
from gpu_spawner.claims.bookings import NO_BOOKINGS, Calendar
from gpu_spawner.claims.claim import Claim, RunningPod, ServerKey, Transition, id_of, with_pod, without_pod
from gpu_spawner.claims.counts import Claims, Held, for_newcomer, running_places
from gpu_spawner.claims.extensions import why_not_extend
from gpu_spawner.claims.outlook import Outlook, plan_for_newcomer
from gpu_spawner.claims.plan import Plan, has_slots, needs_plan
from gpu_spawner.claims.turns import TURN_SECONDS
from gpu_spawner.cluster.lease import End
from gpu_spawner.cluster.pods import Demand
from gpu_spawner.cluster.servers import Server
from gpu_spawner.cluster.snapshot import Snapshot
from gpu_spawner.cluster.users import DELETED
from gpu_spawner.config.schema import GpuConfig
from gpu_spawner.kube.cluster import WatchedCluster

TICK_SECONDS = 1
"""Deadlines, groups and hours change with no event, so they are looked at this often while anyone waits."""
PAUSE_SECONDS = 0.05
OWN_POD_SECONDS = 5
"""How long a start waits for the same server's last pod to go, which may hold the GPU that it wants."""

Listener = Callable[[Transition], None]

_USER_DELETED = Refusal("cancelled", "This user has been deleted.")


class _View(NamedTuple):
    cluster: Snapshot
    snapshot: Snapshot
    good_until: float
    plan: Plan | None = None
    outlook: Outlook | None = None


def _with_slot_of(old: Claim, new: Claim) -> Claim:
    """A claim that takes another's place in line takes its promise too, unless it asks for another time."""
    if not (old.starts_on and old.ask and new.ask and old.ask.terms.duration == new.ask.terms.duration):
        return new
    standing = old.standing and replace(old.standing, basis=None)
    return replace(new, starts_by=old.starts_by, starts_on=old.starts_on, standing=standing)


class Controller:
    def __init__(
        self, cluster: WatchedCluster, allowances: Callable[[], rules.Allowances], log: logging.Logger
    ) -> None:
        """`allowances` is called once for each step."""
        self.cluster = cluster
        self.listeners: list[Listener] = []
        self.quota_met_at = float("-inf")
        self._allowances, self._log = allowances, log
        self._claims: dict[str, Claim] = {}
        self._followers: dict[str, Callable[[Claim], None]] = {}
        self._calendar = NO_BOOKINGS
        self._saved_ends: dict[str, End] = {}
        self._by_server: dict[ServerKey, list[Claim]] | None = None
        self._views: dict[ServerKey | None, _View] = {}
        self._is_due = asyncio.Event()
        cluster.listeners.append(self._is_due.set)
        cluster.server_listeners.append(self._pod_changed)
        cluster.roster.listeners.append(self._follow_users)
        self._task = asyncio.create_task(self._keep_stepping())

    @property
    def config(self) -> GpuConfig:
        return self.cluster.config

    @property
    def claims(self) -> Claims:
        return self._claims

    @property
    def calendar(self) -> Calendar:
        return self._calendar

    def set_calendar(self, calendar: Calendar) -> None:
        self._calendar = calendar
        self._views.clear()
        self._step()

    def line(self) -> list[Claim]:
        return sorted((each for each in self._claims.values() if each.is_in_line), key=lambda c: c.joined_at)

    def of_server(self, key: ServerKey) -> list[Claim]:
        if self._by_server is None:
            self._by_server = {}
            for claim in self._claims.values():
                self._by_server.setdefault(claim.key, []).append(claim)
        return self._by_server.get(key, [])

    def running(self, key: ServerKey) -> Claim | None:
        """The claim of the server's latest GPU pod."""
        return next((claim for claim in reversed(self.of_server(key)) if claim.pod), None)

    def pod_of(self, key: ServerKey) -> Server | None:
        return claim.pod if (claim := self.running(key)) else None

    def kept_for(self, key: ServerKey) -> Claim | None:
        """The server's claim in line, if a restart of the hub has left it without a spawn."""
        kept = (claim for claim in self.of_server(key) if claim.is_in_line and not claim.has_spawn)
        return next((claim for claim in kept if not claim.is_change), None)

    def change_of(self, key: ServerKey) -> Claim | None:
        """What the running server waits for, or what is held for it."""
        return next((claim for claim in self.of_server(key) if claim.is_change and claim.is_in_line), None)

    def snapshot(self, key: ServerKey | None = None) -> Snapshot:
        """The cluster as a new request would find it. What the server `key` has or is held is free to it.

        Results are reused for as long as nothing changes.
        """
        return self._view(key if key and self.of_server(key) else None).snapshot

    def outlook(self, key: ServerKey | None = None) -> Outlook:
        """What would come of that new request. Like a snapshot, use it before the next `await`."""
        view, now = self._view(key := key if key and self.of_server(key) else None), time.time()
        if view.outlook and now < view.outlook.now + TICK_SECONDS:
            return view.outlook
        claims, calendar = self._claims, self._calendar
        plan = view.plan or (self._plan(key) if needs_plan(claims, calendar, now) else None)
        outlook = Outlook(claims, view.snapshot, plan, self.config, calendar, plan.now if plan else now)
        self._views[key] = view._replace(outlook=outlook)
        return outlook

    def _view(self, key: ServerKey | None) -> _View:
        cluster, now = self.cluster.snapshot(), time.time()
        if not ((view := self._views.get(key)) and view.cluster is cluster and now < view.good_until):
            if not has_slots(self._claims, self._calendar, now):
                view = _View(cluster, self._for_newcomer(key)[1], inf)
            else:
                plan = self._plan(key)
                kept = [*plan.snapshot.kept, *plan.table.out_of_reach(now)]
                view = _View(cluster, replace(plan.snapshot, kept=kept), now + TICK_SECONDS, plan)
            self._views = {None: self._views[None]} if None in self._views else {}
            self._views[key] = view
        return view

    def _plan(self, key: ServerKey | None) -> Plan:
        claims, snapshot = self._for_newcomer(key)
        plan = plan_for_newcomer(snapshot, claims, self.config, self._calendar, time.time())
        for own in plan.ends_of(key) if key else ():
            plan.table.remove(own)
        return plan

    def _for_newcomer(self, key: ServerKey | None) -> tuple[Claims, Snapshot]:
        cluster = self.cluster.snapshot()
        if not (own := self.of_server(key) if key else []):
            return self._claims, for_newcomer(cluster, self._claims)
        others = {id: c for id, c in self._claims.items() if c.key != key or c.state != "held"}
        view = for_newcomer(cluster, others)
        freed = [place.given_back() for place in running_places(cluster, own).values()]
        return others, replace(view, kept=[*view.kept, *freed])

    def trial(self, claim: Claim) -> Claim:
        """Returns a new claim as it would be decided. Nothing is kept."""
        old = self.kept_for(claim.key) or self.change_of(claim.key)
        _, transitions = self._stepped(
            {k: c for k, c in self._claims.items() if c is not old} | {claim.id: claim}
        )
        return next((each for _, each in transitions if each.id == claim.id), claim)

    def why_not_extend(self, claim: Claim, until: float) -> Refusal | None:
        cluster, allowances, now = self.cluster.snapshot(), self._allowances(), time.time()
        return why_not_extend(
            claim, until, self._claims, cluster, allowances, self.config, self._calendar, now
        )

    def set_end(self, claim_id: str, end: End) -> None:
        """At start-up it may come before the claim's pod has been seen."""
        if claim := self._claims.get(claim_id):
            self._write(replace(claim, end=end))
        else:
            self._saved_ends[claim_id] = end

    def with_held(self, allowance: Allowance, user: str, apart_from: str | None) -> Allowance:
        return Held(self._claims.values()).against(allowance, user, apart_from)

    async def settle(self, ask: Ask, key: ServerKey) -> None:
        """Waits a moment if pods are on their way to or from their nodes. Call it before `submit`."""
        began = time.monotonic()
        while self.cluster.watches["pods"].is_live:
            seconds = time.monotonic() - began
            if any(claim.state == "stopping" for claim in self.of_server(key)):
                if seconds >= OWN_POD_SECONDS:
                    return
            elif seconds >= TURN_SECONDS or joining.is_settled(self._claims.values(), ask, time.time()):
                return
            await asyncio.sleep(0.02)

    def submit(self, claim: Claim, follower: Callable[[Claim], None]) -> None:
        """Checks and claims in one go. `follower` is given the claim now, and after each change."""
        claim = replace(claim, user_id=self.cluster.roster.id_of(claim.user))
        self._followers[claim.id] = follower
        old = self._claims.get(claim.id) or self.kept_for(claim.key) or self.change_of(claim.key)
        if old and (old.id == claim.id or self._is_same(old, claim)):
            if old.is_change:
                claim = replace(claim, state=old.state)  # What is held is decided first.
            elif old.has_waited:
                state = "waiting" if old.state == "waiting" else "held"
                kept = {name: getattr(old, name) for name in ("joined_at", "deadline", "held_until")}
                claim = replace(claim, state=state, has_waited=True, may_linger=True, **kept)  # type: ignore[arg-type]
            claim = _with_slot_of(old, claim)
            del self._claims[old.id]
        elif old:
            self.end(old.id)
            old = None
        self._write(claim, old)
        self._step()

    def submit_change(self, claim: Claim) -> Claim:
        """Returns the claim as it is decided. Unless it is refused, it replaces the server's last change."""
        claim, old = replace(claim, user_id=self.cluster.roster.id_of(claim.user)), self.change_of(claim.key)
        if old and self._is_same(old, claim):
            place = {"state": old.state, "joined_at": old.joined_at, "held_until": old.held_until}
            claim = _with_slot_of(old, replace(claim, has_waited=claim.will_wait, **place))  # type: ignore[arg-type]
        # A trial, so that a refusal does not cost the server what is held for it.
        claims = {key: each for key, each in self._claims.items() if each is not old} | {claim.id: claim}
        after, transitions = self._stepped(claims)
        if claim.id not in after:
            return next(each for _, each in transitions if each.id == claim.id)
        self._claims = after
        for transition in (Transition(old, claim), *transitions):
            self._tell(transition)
        return after[claim.id]

    def note_beside(self, key: ServerKey, pod: RunningPod | None) -> None:
        if claim := self.change_of(key):
            self._write(replace(claim, beside=pod))

    def end_change(self, key: ServerKey) -> None:
        if claim := self.change_of(key):
            self.end(claim.id)

    def count(self, claim: Claim) -> None:
        """Counts GPUs that gpu-spawner does not manage toward their user's limits."""
        self._write(replace(claim, state="starting", user_id=self.cluster.roster.id_of(claim.user)))

    def confirm(self, claim_id: str, gpus: int, demand: Demand) -> None:
        """Notes what the finished pod asks for, which the site's hooks may have changed."""
        if (claim := self._claims.get(claim_id)) and claim.state == "starting":
            self._write(replace(claim, gpus=gpus, demand=demand))

    def wait_for_quota(self, claim_id: str, quota: str, refusal: Refusal, why: str) -> None:
        """Puts a granted claim in line for a quota, or ends it with the refusal if it will not wait."""
        self.quota_met_at = time.monotonic()
        if not (claim := self._claims.get(claim_id)):
            return
        if refused := joining.why_not_join(claim, refusal, self._claims, self.config):
            self.end(claim_id, refused)
        else:
            self._write(joining.waiting_for_quota(claim, quota, why))
            self._step()

    def pass_quota(self, claim_id: str) -> None:
        if claim := self._claims.get(claim_id):
            self._write(replace(claim, quota=None, standing=None))

    def end(self, claim_id: str, refusal: Refusal | None = None) -> None:
        if claim := self._claims.get(claim_id):
            self._write(replace(claim.ended(refusal), moved_at=time.time()))
            if claim.standing:  # The form comes next, and must not show room as still kept.
                self._step()

    def end_kept(self, key: ServerKey) -> None:
        if claim := self.kept_for(key):
            self.end(claim.id)

    def end_pods(self, key: ServerKey) -> None:
        """The hub has stopped this server, whose pod may be from before the hub's last restart."""
        for claim in self.of_server(key):
            if claim.state in ("pending", "running", "stopping"):
                self.end(claim.id)

    def keep_without_spawn(self, claim_id: str) -> None:
        self._followers.pop(claim_id, None)
        self._write(replace(self._claims[claim_id], has_spawn=False))

    def restore(self, stored: Iterable[Claim]) -> None:
        """Takes in the line that an earlier hub process left. Its users may have started again by now."""
        for old in map(self.cluster.roster.follow, stored):
            if old.id in self._claims or old.user_id == DELETED:
                continue
            replaced = ("stopping", "running") if old.is_change else ("stopping",)
            newer = [claim for claim in self.of_server(old.key) if claim.state not in replaced]
            if not newer:
                self._write(old)
            elif newer[-1].is_in_line and self._is_same(old, newer[-1]):
                self._write(replace(newer[-1], joined_at=old.joined_at))
        self._step()

    def _is_same(self, old: Claim, new: Claim) -> bool:
        return joining.takes_place_of(old, new, self.cluster.snapshot(), self.config)

    def _pod_changed(self, old: Server | None, new: Server | None) -> None:
        if new:
            seen = with_pod(self._claims.get(id_of(new)), new)
            self._write(replace(seen, end=self._saved_ends.pop(seen.id, seen.end)))
        # KubeSpawner may have made the pod anew, and then the claim has the new one.
        elif old and (claim := self._claims.get(id_of(old))) and claim.pod and claim.pod.uid == old.uid:
            self._write(without_pod(claim))

    def _follow_users(self) -> None:
        for claim in [claim for claim in self._claims.values() if not claim.pod]:
            if (followed := self.cluster.roster.follow(claim)) is not claim:
                is_deleted = followed.user_id == DELETED
                self._write(followed.ended(_USER_DELETED) if is_deleted else followed)

    async def _keep_stepping(self) -> None:
        while True:
            began = time.monotonic()
            self._is_due.clear()
            try:
                self._step()
            except Exception:
                self._log.exception("gpu-spawner cannot move its line on, and will try again.")
                await asyncio.sleep(TICK_SECONDS)
            # A busy cluster changes all the time, and a long line must not take much of the hub's.
            await asyncio.sleep(max(PAUSE_SECONDS, 10 * min(0.1, time.monotonic() - began)))
            with suppress(TimeoutError):
                async with asyncio.timeout(TICK_SECONDS):
                    await self._is_due.wait()

    def _step(self) -> None:
        if all(c.state in ("pending", "running") and not c.recalled_at for c in self._claims.values()):
            return
        self._claims, transitions = self._stepped(self._claims)
        for transition in transitions:
            self._tell(transition)

    def _stepped(self, claims: Claims) -> tuple[dict[str, Claim], list[Transition]]:
        snapshot, allowances = self.cluster.snapshot(), self._allowances()
        return rules.step(claims, snapshot, allowances, self.config, time.time(), self._calendar)

    def _write(self, claim: Claim, replaced: Claim | None = None) -> None:
        before = replaced or self._claims.get(claim.id)
        if claim.state == "ended":
            self._claims.pop(claim.id, None)
        else:
            self._claims[claim.id] = claim
        self._tell(Transition(before, claim))

    def _tell(self, transition: Transition) -> None:
        claim, self._by_server = transition.after, None
        self._views.clear()
        self._is_due.set()
        if follower := self._followers.get(claim.id):
            follower(claim)
        if claim.state == "ended":
            self._followers.pop(claim.id, None)
        for listener in self.listeners:
            listener(transition)
