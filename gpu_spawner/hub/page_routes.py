"""The routes behind the hub's own pages: the buttons that resume a server, and the home page's refresh."""

import asyncio
from dataclasses import replace

from jupyterhub.user import User
from tornado.httputil import url_concat
from tornado.web import HTTPError, authenticated

from gpu_spawner.admission.profiles import chosen_by
from gpu_spawner.admission.request import MalformedRequest, Request
from gpu_spawner.claims.routes import RuntimeHandler
from gpu_spawner.hub.home import page_url, render_servers, server_in_scope
from gpu_spawner.hub.options import options_with, read_options
from gpu_spawner.hub.runtime import Runtime
from gpu_spawner.hub.spawner import GPUSpawner
from gpu_spawner.hub.upstream import Settings, WithoutActivity, fresh_spawner, has_own_form, spawn_future


class HomeHandler(WithoutActivity, RuntimeHandler[Runtime]):
    async def get(self) -> None:
        """Answers 403 and does not redirect, because a script could not follow to another site's login."""
        if not isinstance(self.current_user, User):
            raise HTTPError(403, "Log in to see your servers.")
        self.set_header("Cache-Control", "no-store")
        self.finish(str(render_servers(self.current_user)))


class RestartHandler(RuntimeHandler[Runtime]):
    @authenticated
    async def get(self) -> None:
        """Starts a server that has stopped unasked. As with the hub's own /spawn, a link is enough."""
        name, server = self.get_argument("user"), self.get_argument("server", "")
        if not (spawner := server_in_scope(self, name, server)):
            raise HTTPError(404, "No access to resources or resources not found")
        if spawner.gpu_stop and not (spawner.active or has_own_form(spawner)):
            await self._resume(fresh_spawner(spawner.user, server))
            page = "spawn-pending"
        else:
            page = "spawn-pending" if spawner.active else "spawn"
        way_back = self.get_argument("next", "")
        self.redirect(url_concat(page_url(spawner, page), {"next": way_back} if way_back else {}))

    async def _resume(self, spawner: GPUSpawner) -> None:
        user, spawner.user_options = spawner.user, spawner.saved_options()
        spawner.handler = self  # a site's `profile_list` may need it, and what its hook sets
        await spawner.run_auth_state_hook(await user.get_auth_state())
        options = await (_with_same_gpu if self.get_argument("gpu", "") == "same" else _without_gpu)(spawner)
        if spawner.active:  # after a double click
            return
        starting = asyncio.ensure_future(self.spawn_single_user(user, spawner.name, options=options))
        starting.add_done_callback(lambda done: done.cancelled() or done.exception())
        await asyncio.wait([starting], timeout=1)
        # The next page tells of a spawn that has failed, but not of one that the hub's limits kept away.
        if starting.done() and not spawn_future(spawner):
            starting.result()


async def _with_same_gpu(spawner: GPUSpawner) -> Settings:
    """The saved request may be for any GPU, but the button has named the one that the server had."""
    assert spawner.gpu_stop
    try:
        request = (await read_options(spawner)).request
    except MalformedRequest:
        request = Request()
    grant = spawner.gpu_stop.get("grant", {})
    if not (request.count and grant.get("model")):
        return dict(spawner.user_options)
    kind = {key: grant.get(key) for key in ("count", "model", "mode", "mig_profile")}
    return await options_with(spawner, replace(request, **kind))


async def _without_gpu(spawner: GPUSpawner) -> Settings:
    """Options that name a profile would get that profile's own GPU."""
    options = await options_with(spawner, Request())
    profile = chosen_by(options, await spawner.gpu_profiles())
    if not profile.gpus:
        return options
    of_profile = {"profile", *profile.defaults}
    sites = {k: v for k, v in options.items() if k.removesuffix("--unlisted-choice") not in of_profile}
    return sites | Request().to_options()
