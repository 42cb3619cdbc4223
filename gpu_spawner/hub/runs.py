"""Ends runs: when asked to, and when nothing has been heard of one for too long."""

import asyncio
import logging
from typing import Any

from jupyterhub import orm
from jupyterhub.app import JupyterHub

from gpu_spawner.admission.wording import duration
from gpu_spawner.hub.run_state import STATE_KEY, Run, runs_in
from gpu_spawner.hub.saved_state import spawners_with
from gpu_spawner.hub.upstream import handler_without_request, log_name, spawn_future

SILENCE_SECONDS = 120
"""How long a run outlives its client."""
DETACHED_SILENCE_SECONDS = 600
"""The same for a detached run, which reports from inside its server, and has more to lose."""
_LOOK_SECONDS = 0.02


def silence_seconds(run: Run) -> float:
    return DETACHED_SILENCE_SECONDS if run.is_detached and not run.ended_at else SILENCE_SECONDS


class Runs:
    """A run is known here by its id and its server's number, which outlasts a rename of either."""

    def __init__(self, hub: JupyterHub, log: logging.Logger) -> None:
        self._hub, self._log = hub, log
        self._timers: dict[tuple[int, str], asyncio.TimerHandle] = {}
        self._endings: dict[tuple[int, str], asyncio.Task[None]] = {}
        self._taking_over = asyncio.create_task(self._take_over()) if getattr(hub, "db", None) else None

    def hear(self, saved: Any, run: Run) -> None:
        """Starts the run's time of silence anew. `saved` is its server's `orm.Spawner`."""
        key = saved.id, run.id
        if timer := self._timers.pop(key, None):
            timer.cancel()
        if run.has_server or not run.is_detached:
            self._timers[key] = asyncio.get_running_loop().call_later(silence_seconds(run), self._lapse, key)

    def is_ending(self, saved: Any, run: Run) -> bool:
        return (saved.id, run.id) in self._endings

    def end(self, saved: Any, run: Run, keep: bool) -> "asyncio.Task[None]":
        """Stops the run's server. Unless it is to `keep` them, it removes the run and a server of its own."""
        key = saved.id, run.id
        if key not in self._endings:
            self.hear(saved, run)  # so that an ending which fails is tried again
            self._endings[key] = asyncio.create_task(self._end(key, keep))
        return self._endings[key]

    async def _take_over(self) -> None:
        """Nobody can report before the hub listens, so the times begin then."""
        while not getattr(self._hub, "http_server", None):  # noqa: ASYNC110 (the hub has no event for it)
            await asyncio.sleep(0.5)
        for saved in spawners_with(self._hub.db, STATE_KEY):
            for run in runs_in(saved):
                self.hear(saved, run)

    def _find(self, key: tuple[int, str]) -> tuple[Any, Run] | None:
        saved = self._hub.db.get(orm.Spawner, key[0])
        run = next((each for each in runs_in(saved) if each.id == key[1]), None)
        return (self._hub.users[saved.user].spawners[saved.name], run) if run else None

    def _lapse(self, key: tuple[int, str]) -> None:
        del self._timers[key]
        if not (found := self._find(key)) or (found[1].is_detached and not found[1].has_server):
            return
        spawner, run = found
        silence = duration(silence_seconds(run))
        self._log.warning("Ending the run %s of %s, after %s of silence.", run.id, log_name(spawner), silence)
        spawner.save_run(
            run.ended("silent", f"The hub heard nothing of the run for {silence}, and ended it.")
        )
        self.end(spawner.orm_spawner, run, keep=run.is_detached)

    async def _end(self, key: tuple[int, str], keep: bool) -> None:
        try:
            if (found := self._find(key)) and found[1].has_server:
                await self._stop(key)
            if not keep and (found := self._find(key)) and not found[1].has_server:
                await self._remove(*found)
        except Exception:
            self._log.exception("gpu-spawner cannot end the run %s, and will try again.", key[1])
        finally:
            del self._endings[key]

    async def _stop(self, key: tuple[int, str]) -> None:
        while (found := self._find(key)) and found[1].has_server:
            spawner = found[0]
            spawn = spawn_future(spawner)
            if spawner.pending == "spawn" and spawn and spawn.cancel():
                await asyncio.sleep(1)  # as JupyterHub does, for a pod that is being created
            elif spawner.pending:
                await asyncio.sleep(_LOOK_SECONDS)
            elif spawner.server:
                spawner.note_stop_by(spawner.user)
                handler = handler_without_request(self._hub, spawner.user)
                await (await handler.stop_single_user(spawner.user, spawner.name))
                await asyncio.sleep(_LOOK_SECONDS * bool(spawner.server))
            else:  # The last hub was killed, and has left at most a place in line.
                spawner.gpu_runtime.controller.end_kept(spawner.server_key)
                spawner.take_back_from_run("stopped", "The run's server was stopped.")

    async def _remove(self, spawner: Any, run: Run) -> None:
        if run.owns_server:
            try:
                await spawner.delete_forever()
            except Exception:
                if not spawner.is_api_server_back():
                    raise
                self._log.exception("Cannot delete the volume of %s.", log_name(spawner))
        if run.owns_server and not spawner.active:
            spawner.user.spawners.pop(spawner.name, None)
            self._hub.db.delete(spawner.orm_spawner)
            self._hub.db.commit()
        else:
            spawner.forget_run(run)
