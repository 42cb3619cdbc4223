"""Restarts a running server with other GPUs. If the new server fails, it starts one without a GPU.

A switch is saved in the server's state at each stage, so the next hub finishes it if this one is killed.
"""

import asyncio
import logging
import time
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from jupyterhub.app import JupyterHub
from jupyterhub.handlers.base import BaseHandler
from jupyterhub.user import User
from jupyterhub.utils import maybe_future
from kubespawner import KubeSpawner
from tornado.web import HTTPError

from gpu_spawner.claims.claim import ServerKey
from gpu_spawner.claims.controller import Controller
from gpu_spawner.hub.kept_places import KeptPlaces
from gpu_spawner.hub.reasons import words_of
from gpu_spawner.hub.saved_state import spawners_with
from gpu_spawner.hub.upstream import Settings, fresh_spawner, handler_without_request, spawn_future

STATE_KEY = "gpu_switch"
LOOK_SECONDS = 0.5
STALE_SECONDS = 3600
"""Nobody is waiting any more for a switch that a hub left longer ago than this."""
BUSY_HUB_SECONDS = 120
"""How long a start is tried again while the hub is at its limit of spawns or of servers."""


@dataclass(frozen=True)
class Switch:
    options: Settings
    without_gpu: Settings
    began_at: float
    stage: Literal["stopping", "starting", "falling back"] = "stopping"
    failure: str = ""
    """Why the server did not start with `options`."""
    why: str = ""
    """What the user is told afterwards, if the switch was not their own wish."""


class Switchable(KubeSpawner):
    gpu_switch: Switch | None = None

    def get_state(self) -> dict[str, Any]:
        state: dict[str, Any] = super().get_state()
        return {**state, STATE_KEY: asdict(self.gpu_switch)} if self.gpu_switch else state

    def load_state(self, state: dict[str, Any]) -> None:
        super().load_state(state)
        self.gpu_switch = Switch(**state[STATE_KEY]) if STATE_KEY in state else None


class Switches:
    def __init__(
        self, hub: JupyterHub, controller: Controller, kept_places: KeptPlaces, log: logging.Logger
    ) -> None:
        self._hub, self._controller, self._kept_places, self._log = hub, controller, kept_places, log
        self._tasks: set[asyncio.Task[None]] = set()
        self._born_at = time.time()

    def begin(self, handler: BaseHandler, user: User, name: str, switch: Switch) -> None:
        """Returns at once. The caller has claimed the new GPUs."""
        _save(user, name, switch)
        self._tasks.add(task := asyncio.create_task(self._see_through(handler, user, name)))
        task.add_done_callback(self._tasks.discard)

    async def resume(self) -> None:
        """Goes on with the switches that the last hub left."""
        hub = self._hub
        while not getattr(hub, "http_server", None):  # noqa: ASYNC110 (the hub has no event for it)
            await asyncio.sleep(LOOK_SECONDS)
        for saved in spawners_with(hub.db, STATE_KEY):
            user = hub.users[saved.user]
            switch = user.spawners[saved.name].gpu_switch
            if not switch or switch.began_at >= self._born_at:
                continue
            if time.time() > switch.began_at + STALE_SECONDS:
                _save(user, saved.name, None)
            else:
                self.begin(handler_without_request(hub, user), user, saved.name, switch)

    async def end_orphaned_waits(self) -> None:
        """JupyterHub calls no hook for a server that it finds dead as it starts."""
        while changes := [each for each in self._controller.line() if each.is_change]:
            servers = {claim.id: self._spawner_of(claim.key) for claim in changes}
            for claim_id, spawner in servers.items():
                if not (spawner and (spawner.active or spawner.gpu_switch)):
                    self._controller.end(claim_id)
                else:
                    spawner.note_running_pod()
            if not any(spawner and spawner.pending == "check" for spawner in servers.values()):
                return
            await asyncio.sleep(LOOK_SECONDS)

    def _spawner_of(self, key: ServerKey) -> Any:
        user = self._hub.users.get(key[0])
        return user.spawners[key[1]] if user and key[1] in user.orm_spawners else None

    async def _see_through(self, handler: BaseHandler, user: User, name: str) -> None:
        """If the hub exits, this is cancelled, and leaves the switch saved."""
        is_forced = bool(user.spawners[name].gpu_switch.why)
        try:
            ending = await self._switch(handler, user, name)
        except Exception as error:
            self._log.exception("gpu-spawner cannot change the GPUs of %s:%s", user.name, name)
            ending = f"The change of GPU failed. {words_of(error)}"
        # A borrower's new server waits in the background, and that wait goes on.
        if (claim := self._controller.change_of((user.name, name))) and not (
            is_forced and claim.will_wait and name in user.orm_spawners and user.spawners[name].ready
        ):
            self._controller.end(claim.id)
        if ending:
            self._kept_places.note_ending((user.name, name), ending)
        if name in user.orm_spawners:
            _save(user, name, None)

    async def _switch(self, handler: BaseHandler, user: User, name: str) -> str:
        """Returns what the user has to be told, if anything."""
        switch, fields = user.spawners[name].gpu_switch, user.spawners[name].site_fields
        await _until_checked_or_stopped(user, name)
        if switch.stage == "stopping":
            if user.spawners[name].ready:
                await handler.stop_single_user(user, name)
                await _until_checked_or_stopped(user, name)
            if user.spawners[name].active:
                return "Your server could not be stopped, so its GPUs have not changed. Try again."
            _save(user, name, switch := replace(switch, stage="starting"))
        if switch.stage == "starting":
            if not (failure := await _spawn(handler, user, name, switch.options, fields)):
                return str(switch.why)
            self._controller.end_change((user.name, name))
            _save(user, name, switch := replace(switch, stage="falling back", failure=failure))
        if failure := await _spawn(handler, user, name, switch.without_gpu, fields):
            return f"Your server did not start again, not even without a GPU. {failure}"
        if switch.why:
            return f"{switch.why} It could not rejoin the line. {switch.failure}"
        return f"Your server did not start as you chose, so it now runs without a GPU. {switch.failure}"


def _save(user: User, name: str, switch: Switch | None) -> None:
    """JupyterHub replaces the spawner at each stop, and the new one loads this."""
    spawner = user.spawners[name]
    spawner.gpu_switch = switch
    state = {key: value for key, value in (spawner.orm_spawner.state or {}).items() if key != STATE_KEY}
    spawner.orm_spawner.state = state | ({STATE_KEY: asdict(switch)} if switch else {})
    user.db.commit()


async def _until_checked_or_stopped(user: User, name: str) -> None:
    """A starting hub stops a server that does not answer its check."""
    while user.spawners[name].pending in ("check", "stop"):  # noqa: ASYNC110 (the hub has no event for it)
        await asyncio.sleep(0.02)


async def _spawn(handler: BaseHandler, user: User, name: str, options: Settings, fields: Any) -> str:
    """Returns why the server did not start. It is empty if someone else has started or stopped it."""
    deadline = time.monotonic() + BUSY_HUB_SECONDS
    while not user.spawners[name].active:
        spawner = fresh_spawner(user, name)
        try:
            if fields:
                await maybe_future(spawner.run_options_from_form(fields))
            try:
                await handler.spawn_single_user(user, name, options=dict(options))
            finally:  # The hub may raise while the spawn goes on.
                if future := spawn_future(spawner):
                    await asyncio.wait([future])
            if future and future.cancelled():
                break
            if future:
                future.result()
            return "" if spawner.ready else "The hub's log says why."
        except Exception as error:
            if not (
                isinstance(error, HTTPError) and error.status_code == 429 and time.monotonic() < deadline
            ):
                return words_of(error)
        await asyncio.sleep(LOOK_SECONDS)
    return ""
