"""Handles a form or a link for a server that is starting or running already, which JupyterHub turns away."""

import asyncio
import hashlib
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from jupyterhub.handlers.base import BaseHandler
from jupyterhub.user import User
from jupyterhub.utils import maybe_future
from tornado.httputil import url_concat
from tornado.web import authenticated

from gpu_spawner.admission.request import REQUEST_KEYS, MalformedRequest, Request, parse_form
from gpu_spawner.gpus.names import select_models
from gpu_spawner.hub.form_fields import request_from_selector
from gpu_spawner.hub.home import page_url, server_in_scope
from gpu_spawner.hub.kept_places import change_url
from gpu_spawner.hub.spawner import GPUSpawner
from gpu_spawner.hub.upstream import spawn_future

_CANCEL_SECONDS = 10

_posted: WeakKeyDictionary[GPUSpawner, bytes] = WeakKeyDictionary()
"""A digest of the form that started each spawner. The form itself may hold secrets."""


class TakesSecondChoice(BaseHandler):
    """Goes in front of JupyterHub's handler of /spawn."""

    @authenticated
    async def get(self, user_name: str | None = None, server_name: str | None = "") -> None:
        spawner, way_back = self._find(user_name, server_name), self.get_argument("next", "")
        if spawner and spawner.gpu_switch:
            self.redirect(change_url(spawner, next=way_back))
        elif spawner and spawner.ready and (keys := await self._other_gpu_in_link(spawner)):
            self.redirect(change_url(spawner, next=way_back, **keys))
        else:
            await maybe_future(super().get(user_name, server_name))

    @authenticated
    async def post(self, user_name: str | None = None, server_name: str | None = "") -> None:
        spawner, digest = self._find(user_name, server_name), self._digest()
        if spawner and spawner.gpu_switch:
            self.redirect(change_url(spawner, next=self.get_argument("next", "")))
            return
        if spawner and spawner.pending == "spawn" and _posted.get(spawner) != digest:
            await _cancel(spawner)
        if spawner and (spawner.ready or spawner.pending == "spawn"):
            await self._offer_change_later(
                spawner, is_same=_posted.get(spawner) == digest and not spawner.ready
            )
            return
        await maybe_future(super().post(user_name, server_name))

    def _find(self, user_name: str | None, server_name: str | None) -> GPUSpawner | None:
        """The check of the scope is slow, so it is left out for a user's own server that is at rest."""
        caller, server = self.current_user, server_name or ""
        if isinstance(caller, User) and user_name in (None, "", caller.name):
            own = caller.spawners.get(server)
            if not (isinstance(own, GPUSpawner) and (own.active or own.gpu_switch)):
                return None
        return server_in_scope(self, user_name or caller.name, server)

    def _digest(self) -> bytes:
        fields = {key: values for key, values in self.request.body_arguments.items() if key != "_xsrf"}
        return hashlib.sha256(repr((sorted(fields.items()), self.request.files)).encode()).digest()

    async def spawn_single_user(self, user: Any, server_name: str = "", *args: Any, **kwargs: Any) -> Any:
        if self.request.method == "POST":
            _posted[user.spawners[server_name]] = self._digest()
        return await super().spawn_single_user(user, server_name, *args, **kwargs)

    async def _other_gpu_in_link(self, spawner: GPUSpawner) -> dict[str, Any]:
        """The link's request, unless the server has such GPUs."""
        keys = {
            key: name
            for key in self.request.query_arguments
            if (name := key.removeprefix("opt-")) in REQUEST_KEYS
        }
        if not keys or (site := await spawner.site_keys()).taken:
            return {}
        with suppress(MalformedRequest):
            request = parse_form(
                {name: self.get_query_arguments(key) for key, name in keys.items() if name in site.ours}
            )
            if request.count and not _has(spawner, request):
                return request.to_options()
        return {}

    async def _offer_change_later(self, spawner: GPUSpawner, is_same: bool) -> None:
        """Leads to the progress page, and once the server runs, to a link for the GPUs that were posted."""
        way_back = {"next": self.get_argument("next")} if self.get_argument("next", "") else {}
        with suppress(MalformedRequest):
            fields = {key: self.get_body_arguments(key) for key in self.request.body_arguments}
            if (
                not is_same
                and (request := request_from_selector(fields, (await spawner.site_keys()).ours)).count
            ):
                way_back = {"next": url_concat(page_url(spawner, "spawn"), way_back | request.to_options())}
        self.redirect(url_concat(page_url(spawner, "spawn-pending"), way_back))


async def _cancel(spawner: GPUSpawner) -> None:
    """Ends a spawn that has claimed GPUs, unless its pod is running by now."""
    launch, future = spawner.gpu_attempt, spawn_future(spawner)
    if future and launch.claim and not launch.is_over:
        launch.give_way()
        await asyncio.wait([future], timeout=_CANCEL_SECONDS)


def _has(spawner: GPUSpawner, request: Request) -> bool:
    facts = spawner.gpu_facts or {}
    models = spawner.gpu_runtime.cluster.snapshot().models
    return bool(
        facts.get("count", 0) >= request.count
        and (not request.model or facts.get("model") in select_models(request.model, models))
        and request.mode in (None, facts.get("mode"))
        and request.mig_profile in (None, facts.get("mig_profile"))
        and (facts.get("memory_gb") or 0) >= (request.min_memory_gb or 0)
    )
