"""The hub's routes under /hub/api/gpu/ and /hub/gpu/."""

import json
from typing import Any

from jupyterhub.apihandlers.base import APIHandler
from jupyterhub.user import User
from tornado.web import HTTPError, StaticFileHandler

from gpu_spawner.hub.form import SELECTOR_ROUTE, STATIC_ROUTE
from gpu_spawner.hub.reach import Reach, profiles_of
from gpu_spawner.hub.runtime import runtime_for, settings_of
from gpu_spawner.hub.selector import STATIC_FOLDER


class _GpuHandler(APIHandler):
    async def prepare(self) -> None:
        await super().prepare()
        if self.current_user is None and self.request.method != "OPTIONS":
            raise HTTPError(403, "Missing or invalid credentials.")
        self.set_header("Cache-Control", "no-store")


class OffersHandler(_GpuHandler):
    async def get(self) -> None:
        """What the caller can pick. A service has no pod of its own, and gets what the site's pod reaches."""
        if isinstance(self.current_user, User):
            offers = await self.current_user.spawner.gpu_offers()
        else:
            site = settings_of(self.settings["spawner_class"], self.config)
            runtime = runtime_for(site)
            profiles = [] if callable(site.profile_list) else await profiles_of(site)
            offers = await runtime.offers(
                Reach(lambda key: getattr(site, key), runtime.broker.config, (), profiles)
            )
        self.write(json.dumps({"offers": [offer.to_json() for offer in offers or ()]}))


class SelectorHandler(_GpuHandler):
    async def get(self) -> None:
        """The selector as it is now, for an open form. That may be an admin's, starting someone's server."""
        name, server = self.get_argument("user"), self.get_argument("server", "")
        # A slash or a "!" would change the meaning of the scope.
        may_read = not set("/!") & set(name + server) and self.has_scope(
            f"read:servers!server={name}/{server}"
        )
        is_own = isinstance(self.current_user, User) and self.current_user.name == name
        user = self.find_user(name) if is_own or may_read else None
        if user is None:
            raise HTTPError(404, "No access to resources or resources not found")
        spawner = user.spawners.get(server) or user.spawner
        self.write(json.dumps({"html": await spawner.render_gpu_selector()}))


ROUTES: list[tuple[Any, ...]] = [
    ("/api/gpu/offers", OffersHandler),
    (SELECTOR_ROUTE, SelectorHandler),
    (f"{STATIC_ROUTE}(.*)", StaticFileHandler, {"path": str(STATIC_FOLDER)}),
]
