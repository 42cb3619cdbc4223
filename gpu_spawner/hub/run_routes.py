"""The routes of `gpu-spawner run` and `runs`. A run's server is started by JupyterHub's own handler."""

import asyncio
import json
import os
import time
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from jupyterhub.apihandlers.users import UserServerAPIHandler
from jupyterhub.user import User
from jupyterhub.utils import url_escape_path, url_path_join
from tornado.web import HTTPError, RequestHandler

from gpu_spawner.admission.verdicts import Refusal
from gpu_spawner.admission.wording import granted, printable
from gpu_spawner.claims.routes import GpuApiHandler
from gpu_spawner.hub.kept_places import HUB_RUN
from gpu_spawner.hub.reasons import ErrorHasReason, reason_of, words_of
from gpu_spawner.hub.run_state import Run, runs_in
from gpu_spawner.hub.run_volumes import lasting_mounts, may_have_lasting_volume
from gpu_spawner.hub.runs import silence_seconds
from gpu_spawner.hub.runtime import Runtime
from gpu_spawner.hub.site_form import APART_KEY
from gpu_spawner.hub.times import iso
from gpu_spawner.hub.upstream import Settings, refusal_error, spawn_future
from gpu_spawner.hub.verdict import about_to_start, object_in_body

MOST_RUNS = 50
"""For each user, with those that have ended and are not removed yet."""
_LONGEST_COMMAND = 200
_STOP_SECONDS = 20
_DEFAULT_IN_USE = Refusal(
    "unavailable",
    "This hub has no named servers, so a run needs your default server, which is in use.",
    "Stop it first, or run the command there.",
)
_NO_VOLUME = Refusal(
    "impossible",
    "Your server has no volume that outlasts it, so the results of a detached run would be lost.",
    "Leave out --detach.",
)
_TOO_MANY = Refusal("limit", f"You have {MOST_RUNS} runs already.", "Remove some with `gpu-spawner runs`.")
_LOST = "The run's server was gone when the hub restarted."


class _RunsHandler(ErrorHasReason, GpuApiHandler[Runtime]):
    def caller(self) -> User:
        if not isinstance(user := self.current_user, User):
            raise HTTPError(403, "A run needs a user's token, and this is a service's.")
        return user

    def check_scopes(self) -> User:
        user = self.caller()
        scopes = (f"{scope}!user={user.name}" for scope in ("servers", "access:servers"))
        if missing := [scope for scope in scopes if not self.has_scope(scope)]:
            names = " and ".join(scope.partition("!")[0] + "!user" for scope in missing)
            raise HTTPError(403, f"This token lacks the scope{'s' * (len(missing) > 1)} {names}.")
        return user

    def model(self, user: User, server: str, run: Run) -> dict[str, Any]:
        spawner = user.spawners.get(server)
        spawn = spawner and spawn_future(spawner)
        if self.runtime.runs.is_ending(user.orm_spawners[server], run):
            state = "stopping"
        elif spawn and not spawn.done():  # `pending` ends before a failed spawn does
            state = "starting"
        elif spawner and spawner.active:
            state = {None: "running", "stop": "stopping"}.get(spawner.pending, "starting")
        else:
            state, run = "stopped", run.ended("stopped", _LOST)
        claims = self.runtime.controller.of_server((user.name, server)) if run.has_server else ()
        return {
            **{key: getattr(run, key) for key in ("id", "command", "status", "reason", "message")},
            "detached": run.is_detached,
            "began_at": iso(run.began_at),
            "ended_at": iso(run.ended_at),
            "server": server,
            "server_state": state,
            "has_server": run.has_server and state != "stopped",
            "url": url_path_join(user.url, url_escape_path(server), "/"),
            "gpus": granted(facts) if state == "running" and (facts := spawner.gpu_facts) else None,
            "place": next(
                (each.standing.number for each in claims if each.is_in_line and each.standing), None
            ),
            "mounts": lasting_mounts(spawner) if state == "running" else {},
            "silence_seconds": silence_seconds(run),
            "hub_process": HUB_RUN,
        }


class RunListHandler(_RunsHandler):
    async def get(self) -> None:
        user = self.check_scopes()
        runs = [self.model(user, *each) for each in sorted(_runs_of(user), key=lambda each: each[1].began_at)]
        facts = {"user": user.name, "named_servers": self.allow_named_servers, "proxy_url": self._proxy_url()}
        self.write(json.dumps({"runs": runs, **facts}))

    def _proxy_url(self) -> str:
        """A user's server knows only the hub's own address, which does not lead to other servers."""
        if public := self.settings.get("public_url"):
            return f"{public.scheme}://{public.netloc}"
        for service in ("PROXY_HTTP", "PROXY_PUBLIC"):  # Zero to JupyterHub's, with automatic HTTPS or not
            if host := os.environ.get(f"{service}_SERVICE_HOST"):
                port = os.environ[f"{service}_SERVICE_PORT"]
                return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        bound = urlsplit(self.proxy.public_url)
        is_any = bound.hostname in (None, "0.0.0.0", "::")
        host = f"{urlsplit(self.hub.api_url).hostname}:{bound.port}" if is_any else bound.netloc
        return f"{bound.scheme}://{host}"


class RunHandler(_RunsHandler, UserServerAPIHandler):
    get, patch = RequestHandler.get, RequestHandler.patch  # JupyterHub 6 has these for a server.
    slow_spawn_timeout = 0
    run_id: str | None = None
    """The spawner reads it, to tell the run's own start from any other."""

    async def refresh_auth(self, user: Any, force: bool = False) -> Any:
        """A run goes on, and can be ended, after its user's login has expired."""
        return await super().refresh_auth(user, force) if self.request.method == "PUT" else user

    async def put(self, run_id: str) -> None:
        """Starts the run's server, unless it is active. So a client that got no answer can ask again."""
        user, body = self.check_scopes(), object_in_body(self)
        if body.keys() - {"options", "command", "detach", "for_files", "dry_run"}:
            raise HTTPError(
                400, "The body has only the keys options, command, detach, for_files and dry_run."
            )
        if found := _find(user, run_id):
            server, run = found
            if run.is_detached or body.get("for_files"):
                run = run.ended("stopped", _LOST)
                run = replace(run, is_detached=True, options=_without_gpu(run.options))
            else:
                run = replace(run, ended_at=None, reason=None, message=None)
        elif body.get("for_files"):
            raise HTTPError(404, f"You have no run {run_id}.")
        else:
            server = f"run-{run_id}" if self.allow_named_servers else ""
            options, command = body.get("options", {}), body.get("command", "")
            if not (isinstance(options, dict) and isinstance(command, str)):
                raise HTTPError(400, "options must be an object, and command must be text.")
            await self._check_new(user, server, options, bool(body.get("detach")))
            command = printable(command[:_LONGEST_COMMAND])
            run = Run(run_id, command, time.time(), options, has_server=False, owns_server=bool(server))
        if body.get("dry_run"):
            self.set_status(204)
            return
        if not (found and self.model(user, server, run)["server_state"] != "stopped"):
            self._run = run
            if server not in user.spawners or not user.spawners[server].active:
                await UserServerAPIHandler.post(self, user.name, server)
        if not (found := _find(user, run_id)):
            raise refusal_error(_DEFAULT_IN_USE)
        self.runtime.runs.hear(user.orm_spawners[server], found[1])
        self.set_status(202)
        self.set_header("Content-Type", "application/json")
        self.write(json.dumps(self.model(user, *found)))

    async def _check_new(self, user: User, server: str, options: Settings, will_detach: bool) -> None:
        if server and server in user.orm_spawners:
            raise HTTPError(409, f"You have a server named {server} already.")
        if APART_KEY in options:
            raise HTTPError(400, f"{APART_KEY} is set by the form only.")
        if len(_runs_of(user)) >= MOST_RUNS:
            raise refusal_error(_TOO_MANY)
        most = await self.get_current_user_named_server_limit() if server else 0
        if 0 < most <= len(user.orm_spawners.keys() - {""}):
            cause = f"A run needs a named server, and you have reached this hub's limit of {most}."
            raise refusal_error(Refusal("limit", cause, "Delete one, or fetch or remove an ended run."))
        if not server and self._is_in_use(user.spawner):
            raise refusal_error(_DEFAULT_IN_USE)
        if will_detach:
            twin = await about_to_start(self, user, server, dict(options))
            if not await may_have_lasting_volume(twin):
                raise refusal_error(_NO_VOLUME)

    def _is_in_use(self, spawner: Any, run: Run | None = None) -> bool:
        """A place in line counts, unless it is that run's own."""
        has_place = self.runtime.controller.kept_for(spawner.server_key)
        is_own = run and (run.owns_server or (spawner.gpu_run and spawner.gpu_run.id == run.id))
        return bool(spawner.active or spawner.gpu_switch or (has_place and not is_own))

    async def spawn_single_user(self, user: User, server: str, *names: str, options: object) -> None:
        """JupyterHub's handler calls it once its own checks have passed."""
        spawner, run = user.spawners[server], self._run
        if self._is_in_use(spawner, run):
            raise refusal_error(_DEFAULT_IN_USE)
        spawner.take_back_from_run("stopped", _LOST)
        run = replace(run, has_server=True, options_before=spawner.orm_spawner.user_options)
        spawner.save_run(run)
        self.run_id = run.id
        self.runtime.runs.hear(spawner.orm_spawner, run)
        try:
            await super().spawn_single_user(user, server, *names, options=dict(run.options))
        finally:
            if spawn := spawn_future(user.spawners.get(server, spawner)):
                spawn.add_done_callback(partial(_note_failure, user, run))

    async def post(self, run_id: str) -> None:
        """A report that the run is still wanted. Its own server says so too, once the run is detached."""
        user, body = self.caller(), object_in_body(self)
        own = self.server_named_by_token()
        is_own = own and own.gpu_run and own.gpu_run.id == run_id and self.is_token_of(own)
        server, run = _existing(user if is_own else self.check_scopes(), run_id)
        saved = user.orm_spawners[server]
        if is_own and not run.ended_at:
            if not isinstance(status := body.get("status"), int | None):
                raise HTTPError(400, "status must be a whole number.")
            run = replace(run, is_detached=True)
            own.save_run(run := run if status is None else run.ended(None, None, status))
            if status is not None:
                self.runtime.runs.end(saved, run, keep=True)
        # Someone who follows a detached run's log does not vouch for its command.
        if is_own or run.ended_at or not run.is_detached:
            self.runtime.runs.hear(saved, run)
        if run.has_server:  # or else a culler would take a server with no kernel for inactive
            saved.last_activity = user.last_activity = datetime.now(UTC).replace(tzinfo=None)
            self.db.commit()
        self.write(json.dumps(self.model(user, server, run)))

    async def delete(self, run_id: str) -> None:
        user, keep = self.check_scopes(), bool(self.get_argument("keep", ""))
        server, run = _existing(user, run_id)
        run = run.ended("cancelled", "The run was stopped by its user.")
        user.spawners[server].save_run(run := replace(run, is_detached=run.is_detached or keep))
        ending = self.runtime.runs.end(user.orm_spawners[server], run, keep)
        await asyncio.wait([ending], timeout=_STOP_SECONDS)
        is_done = not (left := _find(user, run_id)) or (keep and ending.done() and not left[1].has_server)
        self.set_status(204 if is_done else 202)


def _runs_of(user: User) -> list[tuple[str, Run]]:
    return [(name, run) for name, saved in user.orm_spawners.items() for run in runs_in(saved)]


def _find(user: User, run_id: str) -> tuple[str, Run] | None:
    return next((each for each in _runs_of(user) if each[1].id == run_id), None)


def _existing(user: User, run_id: str) -> tuple[str, Run]:
    if not (found := _find(user, run_id)):
        raise HTTPError(404, f"You have no run {run_id}.")
    return found


def _without_gpu(options: Settings) -> Settings:
    """The profile stays, because it may decide the volume."""
    return {key: value for key, value in options.items() if not key.startswith("gpu_")} | {"gpu_count": 0}


def _note_failure(user: User, begun: Run, spawn: "asyncio.Future[None]") -> None:
    """The hub has stopped the server by now, which has ended the run without saying why."""
    if not spawn.cancelled() and (error := spawn.exception()) and (found := _find(user, begun.id)):
        server, run = found
        if not run.is_detached:
            why = words_of(error) if hasattr(error, "status_code") else f"The start failed. {words_of(error)}"
            user.spawners[server].save_run(replace(run, ended_at=None).ended(reason_of(error), why))


ROUTES = [("/api/gpu/runs", RunListHandler), ("/api/gpu/runs/([0-9a-f]{8})", RunHandler)]
