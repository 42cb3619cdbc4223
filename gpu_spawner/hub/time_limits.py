"""Stops each GPU server when its time is up, with no help from the server.

A pod's lease says how long it may run, but not from when, and the hub may not patch pods. So the end is saved
in the server's state once the server is ready, and again with each extension.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import replace
from math import inf
from typing import Any

from jupyterhub.app import JupyterHub
from kubespawner import KubeSpawner

from gpu_spawner.admission.verdicts import Refusal
from gpu_spawner.claims.claim import Claim, Transition
from gpu_spawner.claims.controller import Controller
from gpu_spawner.claims.durations import NO_END, end_of
from gpu_spawner.cluster.lease import End
from gpu_spawner.hub.allowances import Allowances
from gpu_spawner.hub.saved_state import spawners_with
from gpu_spawner.hub.switching import Switches
from gpu_spawner.hub.upstream import handler_without_request, log_name
from gpu_spawner.usage.ledger import Ledger

STATE_KEY = "gpu_end"
LOOK_SECONDS = 0.5
RETRY_SECONDS = 10

_TOO_LATE = {
    "hours": "your GPU-hours for this week ran out",
    "budget": "your account's budget for this month ran out",
    "booking_over": "your group's booking ended",
}


class TimeLimited(KubeSpawner):
    gpu_end: dict[str, Any] | None = None
    """As docs/formats.md describes it."""

    def get_state(self) -> dict[str, Any]:
        state: dict[str, Any] = super().get_state()
        return {**state, STATE_KEY: self.gpu_end} if self.gpu_end else state

    def load_state(self, state: dict[str, Any]) -> None:
        super().load_state(state)
        self.gpu_end = state.get(STATE_KEY)

    def clear_state(self) -> None:
        super().clear_state()
        self.gpu_end = None


class TimeLimits:
    def __init__(
        self,
        hub: JupyterHub,
        controller: Controller,
        allowances: Callable[[], Allowances],
        ledger: Ledger,
        switches: Switches,
        log: logging.Logger,
    ) -> None:
        """Make it before the first `await`, so that no pod is seen without its saved end."""
        self._hub, self._controller, self._allowances = hub, controller, allowances
        self._ledger, self._switches, self._log = ledger, switches, log
        self._use_ends: dict[str, End | None] = {}
        """By claim, when its user's hours or its account's budget run out."""
        self._spared_until: dict[str, float] = {}
        """By claim, how far an admin has extended it. Until then, hours and budgets do not stop it."""
        self._otherwise: dict[str, End] = {}
        """By claim, the end that a booking's has replaced."""
        self._stopped_at: dict[str, float] = {}
        self._stops: set[asyncio.Task[None]] = set()
        controller.listeners.append(self._forget)
        if db := getattr(hub, "db", None):
            for saved in spawners_with(db, STATE_KEY):
                if saved.server_id is not None:
                    self._load(saved.state.get(STATE_KEY) or {})
            self._task = asyncio.create_task(self._keep_looking())

    def end_of(self, claim: Claim) -> End | None:
        """When a server will be stopped, for whichever reason comes first."""
        now = time.time()
        claim = self._started(claim, now)
        if claim.id not in self._use_ends:
            self._count_use([claim], now)
        recall = End(claim.recalled_at, "owner") if claim.recalled_at else None
        if use := self._use_ends.get(claim.id):
            use = use._replace(at=max(use.at, self._spared_until.get(claim.id, 0)))
        return min(filter(None, (end_of(claim, now), use, recall)), default=None)

    def set_end(self, claim: Claim, end: End) -> None:
        """It replaces the end that the lease gave. The user is warned `warn_before` ahead of it."""
        if end.reason == "booking":
            self._otherwise[claim.id] = self.end_without_booking(claim)
        self._controller.set_end(claim.id, end)
        self._save(claim, end)

    def end_without_booking(self, claim: Claim) -> End:
        """The end that a server would have if no booking had cut it short."""
        if claim.end and claim.end.reason != "booking":
            return claim.end
        if (lease := claim.lease) and lease.latest_end and lease.latest_end.reason == "booking":
            lease = replace(lease, latest_end=None)
        return (
            self._otherwise.get(claim.id)
            or end_of(replace(claim, lease=lease, end=None), time.time())
            or NO_END
        )

    def extend(self, claim: Claim, until: float, is_admins: bool) -> None:
        """It never shortens. Only an admin's extension outlasts the user's hours and the account's budget."""
        if is_admins:
            self._spared_until[claim.id] = max(until, self._spared_until.get(claim.id, 0))
        if (end := end_of(claim, time.time())) and end.at < until:
            self.set_end(claim, End(until, "time_limit"))
        elif is_admins:
            self._save(claim, claim.end)

    def _load(self, saved: dict[str, Any]) -> None:
        if "at" in saved:
            self._controller.set_end(saved["claim"], _from_json(saved))
        if "otherwise" in saved:
            self._otherwise[saved["claim"]] = _from_json(saved["otherwise"])
        if saved.get("spared_until"):
            self._spared_until[saved["claim"]] = saved["spared_until"]

    def _save(self, claim: Claim, end: End | None) -> None:
        if spawner := self._spawner_of(claim):
            spared = self._spared_until.get(claim.id)
            spawner.gpu_end = {"claim": claim.id, **(_to_json(end) if end else {}), "spared_until": spared}
            if end and end.reason == "booking" and claim.id in self._otherwise:
                spawner.gpu_end["otherwise"] = _to_json(self._otherwise[claim.id])
            spawner.orm_spawner.state = {**(spawner.orm_spawner.state or {}), STATE_KEY: spawner.gpu_end}
            self._hub.db.commit()

    def _forget(self, transition: Transition) -> None:
        if transition.after.state == "ended":
            for by_claim in (self._use_ends, self._spared_until, self._otherwise, self._stopped_at):
                by_claim.pop(transition.after.id, None)

    def _spawner_of(self, claim: Claim) -> Any:
        """None for a pod that an earlier start has left, which `strays` deletes."""
        user = self._hub.users.get(claim.user)
        spawner = user.spawners.get(claim.server) if user else None
        return spawner if spawner and spawner.active and claim.pod and spawner.has_pod_of(claim.pod) else None

    def _started(self, claim: Claim, now: float) -> Claim:
        """Starts the clock of a server that has become ready."""
        claim = self._controller.claims.get(claim.id, claim)
        is_due = claim.state == "running" and not claim.end and claim.lease and claim.lease.seconds
        if is_due and (spawner := self._spawner_of(claim)) and spawner.ready and (end := end_of(claim, now)):
            self.set_end(claim, end)
        return self._controller.claims.get(claim.id, claim)

    def _count_use(self, claims: list[Claim], now: float) -> None:
        """Another server can bring the end forward, but never so far that the warning is cut short."""
        if not self._ledger.has_read:
            return
        ends, warned = self._allowances().ends(claims, now), now + self._controller.config.warn_before
        for claim in (claim for claim in claims if claim.state == "running"):
            if (end := ends.get(claim.id)) and claim.id in self._use_ends:
                before = self._use_ends[claim.id]
                end = end._replace(at=max(end.at, min(warned, before.at if before else inf)))
            self._use_ends[claim.id] = end

    async def _keep_looking(self) -> None:
        while True:
            began = time.monotonic()
            try:
                if getattr(self._hub, "http_server", None):
                    self._look()
            except Exception:
                self._log.exception("gpu-spawner cannot check its time limits, and will try again.")
                await asyncio.sleep(RETRY_SECONDS)
            await asyncio.sleep(max(LOOK_SECONDS, 20 * min(0.2, time.monotonic() - began)))

    def _look(self) -> None:
        now, claims = time.time(), self._controller.claims.values()
        limited = [
            each for each in claims if (each.lease or each.end) and each.state in ("pending", "running")
        ]
        if limited:
            self._count_use(limited, now)
        for claim in limited:
            is_over = (end := self.end_of(claim)) and end.at <= now
            if end and is_over and now >= self._stopped_at.get(claim.id, 0) + RETRY_SECONDS:
                self._stop(claim, end)

    def _stop(self, claim: Claim, end: End) -> None:
        if not (spawner := self._spawner_of(claim)) or spawner.pending in ("check", "stop"):
            return
        if spawner.pending == "spawn":
            if not spawner.gpu_attempt.is_over:  # Otherwise it is about to be ready, or to fail.
                why = _TOO_LATE.get(end.reason, "its GPUs were needed by others")
                cause = f"Your server had not started by the time that {why}."
                self._controller.end(claim.id, Refusal("timed_out", cause))
        elif not spawner.gpu_switch:
            self._log.info("Stopping %s, whose time with its GPUs is up: %s.", log_name(spawner), end.reason)
            self._stopped_at[claim.id] = time.time()
            self._stops.add(task := asyncio.create_task(self._see_stop_through(spawner, end)))
            task.add_done_callback(self._stops.discard)

    async def _see_stop_through(self, spawner: Any, end: End) -> None:
        handler = handler_without_request(self._hub, spawner.user)
        try:
            switch = await spawner.switch_to_line() if end.reason == "owner" else None
            if not spawner.ready or spawner.gpu_switch:
                return
            if switch:
                self._switches.begin(handler, spawner.user, spawner.name, switch)
            else:
                spawner.note_stop(end.reason)
                await handler.stop_single_user(spawner.user, spawner.name)
        except Exception:
            self._log.exception("gpu-spawner cannot stop %s, and will try again.", log_name(spawner))


def _to_json(end: End) -> dict[str, Any]:
    return {"at": None if end == NO_END else end.at, "reason": end.reason}


def _from_json(saved: dict[str, Any]) -> End:
    return End(saved["at"], saved["reason"]) if saved["at"] else NO_END
