"""My GPUs: a user's limits, what is left of their hours and budgets, their servers, and their past use."""

import asyncio
import json
import time
from datetime import datetime
from functools import partial
from typing import Any

from jupyterhub.user import User
from jupyterhub.utils import url_path_join
from markupsafe import Markup
from tornado.web import HTTPError, authenticated

from gpu_spawner.admin import history
from gpu_spawner.admin.parts import templates_of
from gpu_spawner.admission.limits import Allowance, money
from gpu_spawner.admission.wording import access, exact_duration, gpus, granted, listing
from gpu_spawner.claims.bookings import Occurrence
from gpu_spawner.claims.claim import Claim
from gpu_spawner.claims.routes import GpuApiHandler, RuntimeHandler
from gpu_spawner.hub.runtime import Runtime
from gpu_spawner.hub.times import iso, time_tag
from gpu_spawner.store import LedgerError
from gpu_spawner.usage.period import month_start, next_month, next_week
from gpu_spawner.usage.recorder import placed_at
from gpu_spawner.usage.reports import Row, adding_up, total_of

_TEMPLATES = templates_of("gpu_spawner.hub")


class _MeBase(RuntimeHandler[Runtime]):
    async def facts(self) -> dict[str, Any]:
        if not isinstance(user := self.current_user, User):
            raise HTTPError(403, "Only a user has GPUs. This token is a service's.")
        runtime, controller = self.runtime, self.runtime.controller
        await runtime.first_list()
        usage = await self._past_use(user.name)
        runtime.users.note(user)
        allowance = controller.with_held(runtime.allowances()(user.name), user.name, None)
        claims = [each for each in controller.claims.values() if each.user == user.name]
        claims.sort(key=lambda claim: (claim.server, claim.is_in_line))
        is_counted, now = runtime.cluster.server_pods.has_listed, time.time()
        return {
            "user": user.name,
            "limits": [_limits(each, is_counted) for each in allowance.choices(None)],
            "reservations": sorted(allowance.reservations),
            "bookings": list(map(_booking, controller.calendar.of_member(allowance.groups, now))),
            "week_ends_at": iso(next_week(now)),
            "month_ends_at": iso(next_month(now)),
            "servers": list(map(self._describe, claims)) if is_counted else None,
            "usage": usage,
        }

    def _describe(self, claim: Claim) -> dict[str, Any]:
        pod, standing = claim.pod, claim.standing if claim.is_in_line else None
        what = standing.want.what if standing else granted(pod.grant) if pod and pod.grant else None
        end = self.runtime.time_limits.end_of(claim) if claim.state == "running" else None
        return {
            "server": claim.server,
            "state": "waiting" if claim.quota else claim.state,
            "gpus": claim.gpus,
            "description": what or gpus(claim.gpus),
            "account": claim.account,
            "is_borrowed": bool(claim.lease and claim.lease.borrowed_at),
            "started_at": iso(placed_at(pod) if pod else None),
            "ends_at": iso(end.at) if end else None,
            "end_reason": end.reason if end else None,
            "place": standing.number if standing else None,
            "note": (standing.note or standing.why or None) if standing else None,
            "estimated_start": iso(claim.starts_by) if claim.state == "waiting" else None,
            "held_until": iso(claim.held_until) if claim.state == "held" else None,
        }

    async def _past_use(self, name: str) -> dict[str, list[Row]] | None:
        report = partial(self.runtime.ledger.usage, "account", users=[name])
        first = month_start(time.time())
        try:
            async with asyncio.timeout(history.PATIENCE_SECONDS):
                return {
                    "this_month": await report(first, next_month(first)),
                    "last_month": await report(month_start(first - 1), first),
                }
        except (LedgerError, TimeoutError):  # The ledger logs why it fails.
            return None


class MeApiHandler(_MeBase, GpuApiHandler[Runtime]):
    async def get(self) -> None:
        self.write(json.dumps(await self.facts()))


class MePageHandler(_MeBase):
    @authenticated
    async def get(self) -> None:
        self.set_header("Cache-Control", "no-store")
        tools = access, adding_up, exact_duration, gpus, listing, money, total_of
        content = _TEMPLATES.get_template("my_gpus.html").render(
            **await self.facts(),
            **{tool.__name__: tool for tool in tools},
            when=_when,
            home_url=url_path_join(self.hub.base_url, "home"),
        )
        self.finish(await self.render_template("gpu-spawner/my_gpus_page.html", gpu_content=Markup(content)))


def _limits(allowance: Allowance, is_counted: bool) -> dict[str, Any]:
    weekly, budget = allowance.gpu_hours_per_week, allowance.budget_per_month

    def left(limit: float | None, used: float) -> float | None:
        return round(max(0, limit - used), 6) if limit is not None and allowance.knows_all_hours else None

    return {
        "account": allowance.account,
        "may_use_gpus": not allowance.has_no_gpus,
        "max_gpus": allowance.max_gpus,
        "gpus_held": allowance.held if is_counted else None,
        "group_caps": [
            {
                "group": group,
                "max_gpus": cap,
                "gpus_held": allowance.group_held[group] if is_counted else None,
            }
            for group, cap in allowance.group_caps.items()
        ],
        "models": allowance.models,
        "modes": allowance.modes,
        "max_duration_seconds": allowance.max_duration,
        "default_duration_seconds": allowance.default_duration or allowance.max_duration,
        "gpu_hours_per_week": weekly,
        "gpu_hours_left": left(weekly, allowance.hours_used),
        "budget_per_month": budget,
        "budget_left": left(budget, allowance.spent),
        "set_for": {key: source.group for key, source in allowance.sources.items() if source.group},
    }


def _booking(occurrence: Occurrence) -> dict[str, Any]:
    booking = occurrence.booking
    return {
        "name": booking.name,
        "description": gpus(booking.count, booking.offer.model or ""),
        "start": iso(occurrence.start),
        "end": iso(occurrence.end),
    }


def _when(moment: str) -> Markup:
    return time_tag(datetime.fromisoformat(moment).timestamp())


ROUTES = [("/gpu/me", MePageHandler), ("/api/gpu/me", MeApiHandler)]
