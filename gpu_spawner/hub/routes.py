"""The hub's routes under /hub/api/gpu/ and /hub/gpu/."""

import asyncio
import json
from typing import Any

from jupyterhub.handlers.base import BaseHandler
from jupyterhub.user import User
from jupyterhub.utils import url_escape_path, url_path_join
from tornado.web import HTTPError, StaticFileHandler, authenticated

from gpu_spawner.admin import routes as admin
from gpu_spawner.admission.limits import unlimited
from gpu_spawner.admission.offers import offers_to_json
from gpu_spawner.claims.routes import GpuApiHandler, RuntimeHandler
from gpu_spawner.hub import booking_routes, change_routes, my_gpus, page_routes, run_routes, verdict
from gpu_spawner.hub.form import SELECTOR_ROUTE, STATIC_ROUTE
from gpu_spawner.hub.home import EXTEND_ROUTE, HOME_ROUTE
from gpu_spawner.hub.kept_places import CANCEL_ROUTE, CHANGE_ROUTE, HUB_RUN, RESUME_ROUTE
from gpu_spawner.hub.launch import CANCELLED
from gpu_spawner.hub.runtime import Runtime, runtime_of_hub
from gpu_spawner.hub.selector import STATIC_FOLDER
from gpu_spawner.hub.stop_notice import RESTART_ROUTE
from gpu_spawner.hub.upstream import has_own_form, spawn_future
from gpu_spawner.idle.routes import ActivityHandler
from gpu_spawner.usage.routes import UsageHandler


class OffersHandler(GpuApiHandler[Runtime]):
    async def get(self) -> None:
        """Lists what the caller can pick. A service has no pod, so it gets what the site's pod can use."""
        if isinstance(self.current_user, User):
            offers = await self.current_user.spawner.gpu_offers()
        else:
            runtime = self.runtime
            offers = await runtime.offers(runtime.site_drafts, unlimited(runtime.config))
        self.write(json.dumps(offers_to_json(offers or ())))


class SelectorHandler(GpuApiHandler[Runtime]):
    async def get(self) -> None:
        """Renders the selector again for an open form, which may be an admin's for someone else's server."""
        user, server = _whose(self, "read:servers")
        spawner = user.spawners.get(server) or user.spawner
        fields = {key: self.get_query_arguments(key) for key in self.request.query_arguments}
        self.write(json.dumps({"html": await spawner.refreshed_gpu_selector(fields)}))


class CancelHandler(RuntimeHandler[Runtime]):
    @authenticated
    async def get(self) -> None:
        """Handles the link that ends a wait. The claim's id in it keeps other sites from forging it."""
        user, server = _whose(self, "delete:servers")
        claim = self.runtime.controller.claims.get(self.get_argument("attempt"))
        spawner = user.spawners.get(server)
        # Once the pod runs, nothing would stop it, and its GPUs would no longer count against its user.
        future = spawner and not spawner.gpu_attempt.is_over and spawn_future(spawner)
        if not (claim and claim.key == (user.name, server) and (future or not claim.has_spawn)):
            self.redirect(url_path_join(self.hub.base_url, "home"))
            return
        self.runtime.controller.end(claim.id, CANCELLED if claim.has_spawn else None)
        if future:
            await asyncio.wait([future], timeout=10)
        self.redirect(_page_of(self, "spawn", user, server))


class ResumeHandler(GpuApiHandler[Runtime]):
    async def post(self) -> None:
        """A waiting page asks this every few seconds. After a restart of the hub, it answers where to go."""
        user, server = _whose(self, "servers")
        page = None if self.get_argument("run") == HUB_RUN else await self._resume(user, server)
        self.write(json.dumps({"url": page and _page_of(self, page, user, server)}))

    async def _resume(self, user: User, server: str) -> str | None:
        """Starts the server again if it has a place in line. Returns the page to show, if it is known."""
        runtime = self.runtime
        if not runtime.stored_line.has_read.is_set():
            raise HTTPError(503, "The hub has restarted, and has not been able to read the line yet.")
        if server not in user.orm_spawners:
            return "spawn"
        spawner = user.spawners[server]
        if not self.get_scope_filter("servers")(spawner.orm_spawner, kind="server"):
            raise HTTPError(403, "Starting this server needs the scope servers.")
        if spawner.active:
            return None if spawner.pending == "check" else "spawn-pending"
        if not runtime.controller.kept_for((user.name, server)):
            runtime.kept_places.note_loss((user.name, server))
            return "spawn"
        # The site's reader of its form may set things on the spawner, which the saved options would lack.
        if has_own_form(spawner):
            return "spawn"
        # With no options, the hub uses those that it saved for the spawn that it dropped.
        starting = asyncio.ensure_future(self.spawn_single_user(user, server))
        starting.add_done_callback(lambda done: done.cancelled() or done.exception())
        await asyncio.wait([starting], timeout=1)
        return "spawn-pending" if user.spawners[server].active else "spawn"


def _page_of(handler: BaseHandler, page: str, user: User, server: str) -> str:
    return str(url_path_join(handler.hub.base_url, page, user.escaped_name, url_escape_path(server)))


def _whose(handler: BaseHandler, scope: str) -> tuple[Any, str]:
    """The user and the server that the query names, if they are the caller's or within that scope."""
    name, server = handler.get_argument("user"), handler.get_argument("server", "")
    # A slash or a "!" would change the meaning of the scope.
    may = not set("/!") & set(name + server) and handler.has_scope(f"{scope}!server={name}/{server}")
    is_own = isinstance(handler.current_user, User) and handler.current_user.name == name
    if (user := handler.find_user(name) if is_own or may else None) is None:
        raise HTTPError(404, "No access to resources or resources not found")
    return user, server


def _runtime_of(handler: BaseHandler) -> Runtime:
    return runtime_of_hub(handler.settings["spawner_class"], handler.config)


_WITH_RUNTIME = {"find_runtime": _runtime_of}
ROUTES: list[tuple[Any, ...]] = [
    ("/api/gpu/offers", OffersHandler, _WITH_RUNTIME),
    ("/api/gpu/activity", ActivityHandler, _WITH_RUNTIME),
    (SELECTOR_ROUTE, SelectorHandler, _WITH_RUNTIME),
    (CANCEL_ROUTE, CancelHandler, _WITH_RUNTIME),
    (RESUME_ROUTE, ResumeHandler, _WITH_RUNTIME),
    (CHANGE_ROUTE, change_routes.ChangePageHandler, _WITH_RUNTIME),
    (change_routes.CHANGE_API_ROUTE, change_routes.ChangeApiHandler, _WITH_RUNTIME),
    (EXTEND_ROUTE, change_routes.ExtendHandler, _WITH_RUNTIME),
    (change_routes.RELEASE_ROUTE, change_routes.ReleaseHandler, _WITH_RUNTIME),
    (RESTART_ROUTE, page_routes.RestartHandler, _WITH_RUNTIME),
    (HOME_ROUTE, page_routes.HomeHandler, _WITH_RUNTIME),
    *(
        (path, handler, _WITH_RUNTIME)
        for path, handler in (*my_gpus.ROUTES, *verdict.ROUTES, *run_routes.ROUTES, *booking_routes.ROUTES)
    ),
    ("/api/gpu/usage", UsageHandler, _WITH_RUNTIME),
    (f"{admin.STOP_ROUTE}([^/]+)", admin.StopHandler, _WITH_RUNTIME),
    (f"{admin.LINE_ROUTE}([^/]+)", admin.LineHandler, _WITH_RUNTIME),
    (admin.ADMIN_ROUTE, admin.AdminHandler, _WITH_RUNTIME),
    (admin.NOW_ROUTE, admin.AdminNowHandler, _WITH_RUNTIME),
    (f"{admin.STATIC_ROUTE}(.*)", StaticFileHandler, {"path": str(admin.STATIC_FOLDER)}),
    (f"{STATIC_ROUTE}(.*)", StaticFileHandler, {"path": str(STATIC_FOLDER)}),
]
