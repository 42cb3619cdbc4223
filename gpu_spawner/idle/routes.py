"""Receives servers' reports of GPU activity. The answer says when to report next, and when a stop is due."""

import json
import time
from collections.abc import Callable
from typing import Any, Protocol

from jupyterhub import orm
from jupyterhub.user import User
from jupyterhub.utils import utcnow
from pydantic import ValidationError
from tornado.web import HTTPError

from gpu_spawner.admission.limits import Allowance
from gpu_spawner.claims.claim import Claim, quota_of
from gpu_spawner.claims.controller import Controller
from gpu_spawner.claims.routes import GpuApiHandler
from gpu_spawner.cluster.lease import End
from gpu_spawner.cluster.servers import Server
from gpu_spawner.idle.reports import Reports
from gpu_spawner.idle.rules import FASTEST_REPORT_SECONDS, Report, Watch, is_needed
from gpu_spawner.usage.ledger import Ledger

MAX_REPORT_BYTES = 1024


class TimeLimits(Protocol):
    def end_of(self, claim: Claim) -> End | None: ...


class Runtime(Protocol):
    time_limits: TimeLimits
    controller: Controller
    ledger: Ledger
    reports: Reports

    def allowances(self) -> Callable[[str], Allowance]: ...


class Reporter(Protocol):
    """The spawner of a server that reports."""

    user: User
    name: str
    namespace: str
    ready: bool
    orm_spawner: orm.Spawner

    def note_gpu_reclaim(self, idle_seconds: float) -> None: ...


class ActivityHandler(GpuApiHandler[Runtime]):
    async def refresh_auth(self, user: Any, force: bool = False) -> Any:
        """Does not refresh the user's login, because a server must keep reporting after that has expired."""
        return user

    async def post(self) -> None:
        spawner, server = self._reporter()
        assert server.claim_id
        controller, report = self.runtime.controller, self._report()
        before = self.runtime.reports.of(server.claim_id)
        watch = self.runtime.reports.hear(
            server.claim_id, report, lambda: _may_stop(spawner, server, controller)
        )
        if before and report.utilization is not None:
            seconds = watch.reported_at - before.reported_at
            self.runtime.ledger.add_activity(server.claim_id, seconds, report.utilization)
        if report.use == "busy":  # jupyterhub-idle-culler reads `last_activity`.
            spawner.user.last_activity = spawner.orm_spawner.last_activity = utcnow(with_tz=False)
            self.db.commit()

        is_dry_run = bool(controller.config.idle and controller.config.idle.dry_run)
        left = watch.seconds_left
        self.finish(json.dumps(self._answer(controller.claims[server.claim_id], left, is_dry_run)))
        is_noted_already = is_dry_run and before and before.seconds_left == 0
        if left == 0 and not is_noted_already:
            await self._reclaim(spawner, server, watch, is_dry_run)

    def _answer(self, claim: Claim, idle_left: float | None, is_dry_run: bool) -> dict[str, Any]:
        """`stop_in` is for the earliest stop whose warning has begun."""
        end, warning = self.runtime.time_limits.end_of(claim), self.runtime.controller.config.warn_before
        ends_in = max(0, round(end.at - time.time(), 1)) if end else None
        stops = [] if idle_left is None or is_dry_run else [(idle_left, "idle")]
        due = [self._interval, idle_left]
        if end and ends_in is not None:
            stops += [(ends_in, end.reason)] if ends_in <= warning else []
            due.append(max(FASTEST_REPORT_SECONDS, ends_in - warning if ends_in > warning else ends_in))
        stop_in, reason = min(stops, default=(None, None))
        theirs = self.runtime.allowances()(claim.user).choices(claim.account) if end else ()
        return {
            "interval": min(filter(None, due)),
            "stop_in": stop_in,
            "reason": reason,
            "ends_in": ends_in,
            "end_reason": end and end.reason,
            "max_duration": theirs[0].max_duration if theirs else None,
        }

    @property
    def _interval(self) -> float:
        """An owner can begin a warning at any time, and the server must hear of it early on."""
        warning = self.runtime.controller.config.warn_before
        return min(self.runtime.reports.interval, max(FASTEST_REPORT_SECONDS, warning / 4))

    def _reporter(self) -> tuple[Reporter, Server]:
        """Finds the server by its token. A report names no server, so it cannot be about someone else's."""
        if (spawner := self.server_named_by_token()) is None:
            raise HTTPError(403, "Only a server can report, with its own token.")
        server = self.runtime.controller.pod_of((spawner.user.name, spawner.name))
        if not (server and server.claim_id and server.grant):
            raise HTTPError(409, "This server is not known to have been granted a GPU.")
        if not self.runtime.reports.allows_report(server.claim_id, self._interval):
            raise HTTPError(429, "Too many reports.")
        if not self.is_token_of(spawner):
            raise HTTPError(403, "Only a server can report, with its own token.")
        return spawner, server

    def _report(self) -> Report:
        if len(self.request.body) > MAX_REPORT_BYTES:
            raise HTTPError(413, f"A report is at most {MAX_REPORT_BYTES} bytes.")
        try:
            return Report.model_validate_json(self.request.body)
        except ValidationError as error:
            problem = error.errors()[0]
            raise HTTPError(
                400, "Not a report: %s %s", "".join(map(str, problem["loc"])), problem["msg"]
            ) from None

    async def _reclaim(self, spawner: Reporter, server: Server, watch: Watch, dry_run: bool) -> None:
        idle = watch.idle_seconds(watch.reported_at) or 0
        doing = "Would stop (a dry run)" if dry_run else "Stopping"
        name = f"{spawner.user.name}:{spawner.name}".removesuffix(":")
        self.log.info("%s %s: its GPUs have been idle for %d seconds.", doing, name, idle)
        assert server.claim_id
        self.runtime.ledger.mark_idle(server.claim_id, dry_run)
        for listener in self.runtime.reports.on_stop:
            listener(dry_run)
        if not dry_run:
            spawner.note_gpu_reclaim(idle)
            await self.stop_single_user(spawner.user, spawner.name)


def _may_stop(spawner: Reporter, server: Server, controller: Controller) -> bool:
    assert server.grant
    assert server.demand
    settings = controller.config.idle
    if not settings or not spawner.ready or settings.exempts(group.name for group in spawner.user.groups):
        return False
    if not settings.only_when_needed:
        return True
    # If someone waits for the namespace's quota, this server's share is needed even while GPUs are free.
    quota = quota_of(spawner.namespace, server.grant["resource"])
    if any(claim.quota == quota for claim in controller.claims.values()):
        return True
    return is_needed(server.grant, server.demand, controller.snapshot(), controller.config)
