"""The page and the REST routes by which a running server gets, changes or gives back a GPU."""

import json
import time
from dataclasses import replace
from typing import Any

from jupyterhub.handlers.base import BaseHandler
from jupyterhub.user import User
from jupyterhub.utils import url_escape_path, url_path_join
from markupsafe import Markup
from tornado.web import HTTPError, authenticated

from gpu_spawner import __version__
from gpu_spawner.admission.request import (
    REQUEST_KEYS,
    MalformedRequest,
    Request,
    check_spelling,
    parse_form,
    parse_request,
    quote,
)
from gpu_spawner.admission.verdicts import Refusal
from gpu_spawner.admission.wording import duration, gpus
from gpu_spawner.claims.routes import GpuApiHandler, RuntimeHandler
from gpu_spawner.hub.changing import ChangeRefused, change, status_of
from gpu_spawner.hub.extending import extend
from gpu_spawner.hub.form import STATIC_ROUTE
from gpu_spawner.hub.form_fields import request_from_selector
from gpu_spawner.hub.home import page_url, server_in_scope
from gpu_spawner.hub.kept_places import CHANGE_ROUTE, change_url
from gpu_spawner.hub.reasons import ErrorHasReason
from gpu_spawner.hub.runtime import Runtime
from gpu_spawner.hub.selector_terms import describe_end
from gpu_spawner.hub.spawner import GPUSpawner
from gpu_spawner.hub.times import next_minute, time_tag
from gpu_spawner.hub.upstream import refusal_error, refusal_status

CHANGE_API_ROUTE = f"/api{CHANGE_ROUTE}"
RELEASE_ROUTE = "/api/gpu/release"
MAX_BODY_BYTES = 4096


class _ServerApiHandler(ErrorHasReason, GpuApiHandler[Runtime]):
    async def refresh_auth(self, user: Any, force: bool = False) -> Any:
        """A server goes on asking with its own token after its user's login has expired."""
        return user if self.has_servers_token else await super().refresh_auth(user, force)

    def find_server(self) -> GPUSpawner:
        """The server that the caller may stop and start, or whose own token the caller has."""
        own = self.server_named_by_token()
        if not (own and self.is_token_of(own)):
            return _server_in_scope(self)
        if (
            self.get_argument("user", own.user.name),
            self.get_argument("server", own.name),
        ) != own.server_key:
            raise HTTPError(403, "A server's token is good only for that server.")
        assert isinstance(own, GPUSpawner)
        return own

    def read_body(self, if_no_object: str) -> dict[str, Any]:
        if len(self.request.body) > MAX_BODY_BYTES:
            raise HTTPError(413, f"The body is at most {MAX_BODY_BYTES} bytes.")
        if not isinstance(body := self.get_json_body(), dict):
            raise MalformedRequest(if_no_object)
        check_spelling(body, may_be_sites=False)
        return body


class ChangeApiHandler(_ServerApiHandler):
    async def get(self) -> None:
        self.write(json.dumps(status_of(self.find_server())))

    async def post(self) -> None:
        if self.has_servers_token:  # Anyone with a terminal on the server can read it.
            raise HTTPError(403, "A server's own token cannot change its GPU.")
        spawner = _server_in_scope(self)
        try:
            await change(self, spawner, self._request())
        except MalformedRequest as error:
            raise refusal_error(Refusal("malformed", error.why)) from None
        except ChangeRefused as error:
            raise refusal_error(error.refusal) from None
        self.set_status(202)
        self.write(json.dumps(status_of(spawner)))

    async def delete(self) -> None:
        spawner = self.find_server()
        if spawner.gpu_switch:
            raise HTTPError(409, "This server is changing its GPU already.")
        _leave(spawner)
        self.set_status(204)

    def _request(self) -> Request | None:
        body = self.read_body("Send a JSON object with the request's keys, or {} to take a held GPU.")
        if others := body.keys() - REQUEST_KEYS:
            raise MalformedRequest(f"{quote(min(others))} is not a GPU option, and only those can change.")
        if not body:
            return None
        request, has_count = parse_request(body), body.get("gpu_count") not in (None, "")
        if request.count or has_count:
            return request if request.count else Request()
        if not request.wait:
            raise MalformedRequest("Say which GPU you want, or send a gpu_count of 0 to give yours back.")
        return replace(request, count=1)


class ExtendHandler(_ServerApiHandler):
    async def post(self) -> None:
        spawner = self.find_server()
        claim = self.runtime.controller.running(spawner.server_key)
        if claim and not self.runtime.reports.allows_extension(claim.id):
            raise HTTPError(429, "Too many requests for an extension. Try again in a few seconds.")
        may_administer = self.get_scope_filter("admin:servers")(spawner.orm_spawner, kind="server")
        try:
            body = self.read_body('Send a JSON object, such as {"gpu_duration": "2h"}.')
            if others := body.keys() - {"gpu_duration"}:
                raise MalformedRequest(f"An extension takes only gpu_duration, and not {quote(min(others))}.")
            extend(spawner, parse_request(body).terms.duration, may_administer and not self.has_servers_token)
        except MalformedRequest as error:
            raise refusal_error(Refusal("malformed", error.why)) from None
        except ChangeRefused as error:
            raise refusal_error(error.refusal) from None
        self.write(json.dumps(status_of(spawner)))


class ReleaseHandler(_ServerApiHandler):
    async def post(self) -> None:
        spawner = self.find_server()
        if not (spawner.ready and self.runtime.controller.pod_of(spawner.server_key)) or spawner.gpu_switch:
            raise HTTPError(409, "This server is not running with a GPU, so it has none to give back.")
        self.log.info("Stopping %s:%s, which gives its GPUs back.", *spawner.server_key)
        self.set_status(202)
        self.finish()  # The caller may be the server itself.
        spawner.note_stop("released")
        await self.stop_single_user(spawner.user, spawner.name)


class ChangePageHandler(RuntimeHandler[Runtime]):
    @authenticated
    async def get(self) -> None:
        spawner = _server_in_scope(self)
        status, is_done = status_of(spawner), bool(self.get_argument("done", ""))
        if status["state"] == "switching" and not is_done:
            self.redirect(self._own_url(spawner, done=1))
        elif status["state"] == "none" and not status["message"] and spawner.ready and is_done:
            self.redirect(self._way_back(spawner))
        elif not (spawner.ready or spawner.gpu_switch or (status["message"] and not spawner.active)):
            self.redirect(page_url(spawner, "spawn"))
        else:
            try:
                keys = self.request.query_arguments.keys() & REQUEST_KEYS
                start = parse_form({key: self.get_query_arguments(key) for key in keys}) if keys else None
            except MalformedRequest as error:
                await self._show(spawner, None, str(error), 400)
            else:
                await self._show(spawner, start)

    @authenticated
    async def post(self) -> None:
        spawner, action, request = _server_in_scope(self), self.get_body_argument("action", ""), None
        try:
            if action == "leave" and not spawner.gpu_switch:
                _leave(spawner)
            elif not spawner.gpu_switch:  # A second click, or a second tab, gets to see the progress.
                fields = {key: self.get_body_arguments(key) for key in self.request.body_arguments}
                request = None if action == "take" else request_from_selector(fields)
                request = Request() if request and not request.count else request
                if request == Request() and not status_of(spawner)["has_gpu"]:
                    raise MalformedRequest("Pick a GPU. Your server has none to give back.")
                await change(self, spawner, request)
        except MalformedRequest as error:
            await self._show(spawner, request, str(error), 400)
        except ChangeRefused as error:
            await self._show(spawner, request, str(error), refusal_status(error.refusal))
        else:
            is_settled = status_of(spawner)["state"] in ("none", "waiting")
            self.redirect(self._way_back(spawner) if is_settled else self._own_url(spawner))

    async def _show(
        self, spawner: GPUSpawner, start: Request | None, error: str = "", code: int = 200
    ) -> None:
        status, controller = status_of(spawner), self.runtime.controller
        claim, pod = controller.change_of(spawner.server_key), controller.pod_of(spawner.server_key)
        has_choice = spawner.ready and not spawner.gpu_switch and not (await spawner.site_keys()).taken
        running = controller.running(spawner.server_key)
        end = self.runtime.time_limits.end_of(running) if running else None
        whose = change_url(spawner).partition("?")[2]
        page = await self.render_template(
            "gpu-spawner/change.html",
            server=spawner,
            status=status,
            error=error,
            is_done=bool(self.get_argument("done", "")),
            holds=pod and gpus(pod.gpus, (pod.grant or {}).get("model") or ""),
            held_for=claim and claim.held_until and duration(max(1, claim.held_until - time.time())),
            held_terms=claim and claim.state == "held" and await spawner.describe_held(claim),
            starts_by=claim and claim.starts_by and time_tag(next_minute(claim.starts_by)),
            stop=end and describe_end(end),
            selector=has_choice and Markup(await spawner.render_gpu_selector(is_change=True, start=start)),
            own_url=self._own_url(spawner),
            way_back=self._way_back(spawner),
            start_url=page_url(spawner, "spawn"),
            status_url=f"{url_path_join(self.hub.base_url, CHANGE_API_ROUTE)}?{whose}",
            script_url=f"{url_path_join(self.hub.base_url, STATIC_ROUTE, 'change.js')}?v={__version__}",
        )
        self.set_status(code)
        self.set_header("Cache-Control", "no-store")
        self.finish(page)

    def _own_url(self, spawner: GPUSpawner, **query: object) -> str:
        return change_url(spawner, next=self._way_back(spawner), **query)

    def _way_back(self, spawner: GPUSpawner) -> str:
        """JupyterHub's check keeps `next` on this site."""
        server = str(url_path_join(spawner.user.base_url, url_escape_path(spawner.name), "/"))
        found = str(self.get_next_url(default=server))
        return server if found.startswith(f"{server}?") else found  # It adds our query to the default.


def _server_in_scope(handler: BaseHandler) -> GPUSpawner:
    """The server that the query names, or else the caller's own, if the caller may stop and start it."""
    caller = handler.current_user
    name = handler.get_argument("user", caller.name if isinstance(caller, User) else "")
    server = handler.get_argument("server", "")
    if spawner := server_in_scope(handler, name, server):
        return spawner
    if handler.find_user(name) is caller and server not in caller.orm_spawners:
        raise HTTPError(404, "You have no such server.")
    raise HTTPError(403, "Only someone who may stop and start this server can change its GPU.")


def _leave(spawner: GPUSpawner) -> None:
    spawner.gpu_runtime.controller.end_change(spawner.server_key)
    spawner.gpu_runtime.kept_places.forget(spawner.server_key)
