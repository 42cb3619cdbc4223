"""The handlers of the admin page, of the part that refreshes itself, and of its Stop button."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import urlencode

from jupyterhub.apihandlers.users import UserServerAPIHandler
from jupyterhub.handlers.base import BaseHandler
from jupyterhub.user import User
from jupyterhub.utils import url_path_join
from markupsafe import Markup
from tornado.web import HTTPError, authenticated

from gpu_spawner import __version__
from gpu_spawner.admin.charts import axis, stack
from gpu_spawner.admin.history import DEFAULT_PERIOD, named_periods, period_of, read_history
from gpu_spawner.admin.overview import Holder, Overview, is_waiter, kind_of, make_overview
from gpu_spawner.admin.parts import templates_of
from gpu_spawner.admin.timing import Bookings, TimeLimits, Timing
from gpu_spawner.admission.candidates import Drafts
from gpu_spawner.admission.limits import money
from gpu_spawner.admission.verdicts import Refusal
from gpu_spawner.admission.wording import duration, listing
from gpu_spawner.claims.claim import Claim
from gpu_spawner.claims.controller import Controller
from gpu_spawner.claims.routes import GpuApiHandler, RuntimeHandler
from gpu_spawner.cluster.servers import Server
from gpu_spawner.cluster.snapshot import Snapshot
from gpu_spawner.config.changes import ConfigStatus
from gpu_spawner.idle.reports import Reports
from gpu_spawner.k8s.documents import InputError
from gpu_spawner.kube.cluster import WatchedCluster
from gpu_spawner.store import LedgerError
from gpu_spawner.usage.ledger import Ledger
from gpu_spawner.usage.recorder import placed_at

ADMIN_ROUTE = "/gpu/admin"
ADMIN_SCOPES = ("admin-ui", "read:servers")
"""The page lists everyone's servers, so it needs both scopes without a filter."""
NOW_ROUTE = f"{ADMIN_ROUTE}/now"
STATIC_ROUTE = f"{ADMIN_ROUTE}/static/"
LINE_ROUTE = "/api/gpu/line/"
STOP_ROUTE = "/api/gpu/servers/"
STATIC_FOLDER = Path(__file__).with_name("static")
TEMPLATES = templates_of("gpu_spawner.admin")
MOST_ROWS = 50
_HAS_ENDED = "That server has already ended, so nothing was stopped."
_REMOVED = "took this server out of the line for GPUs."


class Survey:
    """Builds the overview for the admin page and the metrics from what the hub has in memory."""

    def __init__(
        self, controller: Controller, reports: Reports, drafts: Callable[[Snapshot], Drafts]
    ) -> None:
        """`drafts` returns the pods that the site would create for a user with no particular settings."""
        self._controller, self._reports, self._drafts = controller, reports, drafts

    def look(self) -> Overview:
        cluster, snapshot = self._controller.cluster, self._controller.snapshot()
        servers = cluster.server_pods.by_uid.values()
        holders = (Holder(server, self._reports.of(server.claim_id)) for server in servers)
        return make_overview(
            snapshot,
            self._drafts(snapshot),
            cluster.config,
            holders if cluster.server_pods.is_live else None,
        )


class Strays(Protocol):
    def is_this_hub(self, hub_url: str | None) -> bool: ...

    async def delete(self, namespace: str, name: str, uid: str) -> bool: ...


class Runtime(Protocol):
    cluster: WatchedCluster
    controller: Controller
    ledger: Ledger
    strays: Strays
    survey: Survey

    @property
    def bookings(self) -> Bookings: ...

    @property
    def time_limits(self) -> TimeLimits: ...

    @property
    def config_status(self) -> ConfigStatus: ...

    async def first_list(self) -> None: ...


class ServerSpawner(Protocol):
    active: bool

    def has_pod_of(self, server: Server) -> bool: ...


class _AdminBase(RuntimeHandler[Runtime]):
    def authorize(self) -> None:
        if not self.expanded_scopes.issuperset(ADMIN_SCOPES):
            raise HTTPError(403, f"This page needs the scopes {listing(ADMIN_SCOPES)}, with no filter.")
        self.set_header("Cache-Control", "no-store")

    @property
    def period(self) -> str:
        """The page's links and forms pass two dates on as one period."""
        first, last = self.get_argument("from", ""), self.get_argument("to", "")
        return f"{first}..{last}" if first or last else self.get_argument("period", "").lower()

    def link(self, route: str, **query: str) -> str:
        given = urlencode({key: value for key, value in query.items() if value})
        return f"{url_path_join(self.hub.base_url, route)}?{given}".removesuffix("?")

    def render_part(self, name: str, **values: object) -> Markup:
        """Renders with our own Jinja environment, which escapes names whatever the site's template settings
        are.
        """
        tools = {"duration": duration, "listing": listing, "stack": stack, "axis": axis, "link": self.link}
        return Markup(TEMPLATES.get_template(name).render(**tools, **values))

    def render_now(self) -> Markup:
        cluster, overview = self.runtime.cluster, self.runtime.survey.look()
        ledger, wanted = self.runtime.ledger, self.get_argument("user", "")
        found = [each for each in overview.holders or () if wanted.casefold() in each.server.user.casefold()]
        users = {user.name: user for user in self.users.values()}  # those with a server are always loaded
        found.sort(key=lambda each: not self._is_stray(each.server, users.get(each.server.user)))
        line = list(filter(is_waiter, self.runtime.controller.line()))
        zone = self.get_argument("tz", "")
        status = self.runtime.config_status
        about_config = self.render_part(
            "admin_config.html", status=status, age=time.time() - status.loaded_at
        )
        return about_config + self.render_part(
            "admin_now.html",
            timing=Timing(self.runtime.bookings, self.runtime.time_limits, overview, zone, self.has_scope),
            overview=overview,
            wanted=wanted,
            period=self.period,
            found=len(found),
            rows=[self._row(holder, overview, users.get(holder.server.user)) for holder in found[:MOST_ROWS]],
            most_rows=MOST_ROWS,
            in_line=len(line),
            waiters=list(map(self._waiter, line[:MOST_ROWS])),
            watches=cluster.watches,
            config=cluster.config,
            ledger=ledger,
            lost_seconds=ledger.lost_at and time.time() - ledger.lost_at,
            now=time.monotonic(),
        )

    def _waiter(self, claim: Claim) -> dict[str, Any]:
        may_remove = self.has_scope(_scope_to_stop(*claim.key))
        return {
            "claim": claim,
            "seconds": time.time() - claim.joined_at,
            "held_seconds": (claim.held_until or 0) - time.time() if claim.state == "held" else None,
            "remove_url": self.link(f"{LINE_ROUTE}{claim.id}") if may_remove else None,
        }

    def _is_stray(self, server: Server, user: Any) -> bool:
        spawner = user and user.spawners.get(server.name)
        return not runs(spawner, server) and self.runtime.strays.is_this_hub(server.hub_url)

    def _row(self, holder: Holder, overview: Overview, user: Any) -> dict[str, Any]:
        server, config = holder.server, self.runtime.cluster.config
        spawner = user and user.spawners.get(server.name)
        is_known, is_stray = runs(spawner, server), self._is_stray(server, user)
        may_stop = (is_known or is_stray) and self.has_scope(_scope_to_stop(server.user, server.name))
        since = placed_at(server)
        return {
            "server": server,
            "watch": holder.watch,
            "state": holder.state,
            "kind": kind_of(server, overview.nodes.get(server.node or ""), config),
            "held_seconds": time.time() - since if since else None,
            "is_known": is_known,
            "is_stray": is_stray,
            "is_exempt": user and config.idle and config.idle.exempts(group.name for group in user.groups),
            "pending": spawner.pending if is_known else None,
            "stop_url": self.link(f"{STOP_ROUTE}{server.uid}") if may_stop else None,
        }


class AdminHandler(_AdminBase):
    @authenticated
    async def get(self) -> None:
        self.authorize()
        name, user, now = self.period or DEFAULT_PERIOD, self.get_argument("user", ""), time.time()
        try:
            period = period_of(name, now)
        except InputError as error:
            raise HTTPError(400, "%s", error) from None
        await self.runtime.first_list()
        await self.runtime.ledger.first_read()
        history, trouble = None, None
        try:
            history = await read_history(self.runtime.ledger, period)
        except LedgerError as error:
            trouble = str(error)
        content = self.render_part(
            "admin.html",
            now=self.render_now(),
            now_url=self.link(NOW_ROUTE, user=user, period=name),
            xsrf=self.xsrf_token.decode(),
            periods={
                key: (each.title, self.link(ADMIN_ROUTE, period=key, user=user))
                for key, each in named_periods(now).items()
            },
            period=period,
            period_name=name,
            page_url=self.link(ADMIN_ROUTE),
            wanted=user,
            accounts=self.runtime.cluster.config.accounts,
            money=money,
            history=history,
            trouble=trouble,
            note=self.template_namespace.get("announcement_gpu_usage"),
        )
        assets = {kind: self.link(f"{STATIC_ROUTE}admin.{kind}", v=__version__) for kind in ("css", "js")}
        self.finish(
            await self.render_template("gpu-spawner/admin_page.html", gpu_content=content, gpu_assets=assets)
        )


class AdminNowHandler(_AdminBase):
    async def get(self) -> None:
        """Answers 403 instead of redirecting to a login page, which a script could not follow to another
        site.
        """
        self.authorize()
        self.finish(str(self.render_now()))


class NotesWhoStops(BaseHandler):
    """Tells a spawner who stops it, which JupyterHub does not. Its user can then be told why it stopped."""

    async def stop_single_user(self, user: User, server_name: str = "") -> Any:
        if note := getattr(user.spawners.get(server_name), "note_stop_by", None):
            note(self.current_user)
        return await super().stop_single_user(user, server_name)


class StopHandler(NotesWhoStops, GpuApiHandler[Runtime]):
    """Stops a server by its pod's UID, so that a stale row cannot stop the user's next server."""

    async def delete(self, uid: str) -> None:
        if not (server := self.runtime.cluster.server_pods.by_uid.get(uid)):
            raise HTTPError(409, _HAS_ENDED)
        user = self.find_user(server.user)
        if user and runs(user.spawners.get(server.name), server):
            # The hub's own route checks the scope, and can stop a server that is still starting.
            await UserServerAPIHandler.delete(self, user.name, server.name)
        else:
            await self._delete_stray(server, uid)

    async def _delete_stray(self, server: Server, uid: str) -> None:
        strays = self.runtime.strays
        if not self.has_scope(_scope_to_stop(server.user, server.name)):
            raise HTTPError(403, "Stopping this pod needs the scope delete:servers for its server.")
        if not strays.is_this_hub(server.hub_url):
            raise HTTPError(403, "That pod belongs to another hub.")
        try:
            was_there = await strays.delete(server.namespace, server.pod_name, uid)
        except ConnectionError as error:
            raise HTTPError(503, "Kubernetes did not delete the pod (%s). Try again.", error) from None
        if not was_there:
            raise HTTPError(409, _HAS_ENDED)
        self.log.info("%s stopped the stray pod %s.", self.current_user.name, server.pod_name)
        self.set_status(202)


class LineHandler(GpuApiHandler[Runtime]):
    """Takes a server out of the line by its claim's id, so that a stale row cannot end anything else."""

    async def delete(self, claim_id: str) -> None:
        controller = self.runtime.controller
        if not ((claim := controller.claims.get(claim_id)) and is_waiter(claim)):
            raise HTTPError(409, "That server is no longer in line.")
        if not self.has_scope(_scope_to_stop(*claim.key)):
            raise HTTPError(403, "This needs the scope delete:servers for that server.")
        self.log.info("%s took %s:%s out of the line for GPUs.", self.current_user.name, *claim.key)
        is_own = isinstance(self.current_user, User) and self.current_user.name == claim.user
        controller.end(claim.id, Refusal("cancelled", f"{'You' if is_own else 'An admin'} {_REMOVED}"))
        self.set_status(204)


def _scope_to_stop(user: str, server: str) -> str:
    return f"delete:servers!server={user}/{server}"


def runs(spawner: ServerSpawner | None, server: Server) -> bool:
    return bool(spawner and spawner.active and spawner.has_pod_of(server))
