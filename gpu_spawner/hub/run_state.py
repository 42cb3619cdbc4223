"""The record of a run, which is kept in the state of the server that it uses.

Nothing of a run is in a spawn's options, so no later start can replay it.
"""

import asyncio
import re
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

from jupyterhub.utils import maybe_future

from gpu_spawner.hub.stop_notice import StopNotice
from gpu_spawner.hub.stop_reasons import told
from gpu_spawner.hub.upstream import Settings, expand

STATE_KEY = "gpu_runs"
_LINE_SECONDS = 30
"""How long a starting hub waits for the stored line, to learn whether a run has a place in it."""
_NAMES_THE_SERVER = re.compile(r"\{\w*(user_server|server_?name)\}")


@dataclass(frozen=True)
class Run:
    id: str
    command: str
    began_at: float
    options: Settings
    has_server: bool = True
    """Whether the server's present start is this run's. Only then may the hub stop it unasked."""
    owns_server: bool = False
    """Whether the server was made for this run, and so is removed with it."""
    options_before: Settings | None = None
    """The server's saved options, which are put back after the run."""
    is_detached: bool = False
    ended_at: float | None = None
    status: int | None = None
    reason: str | None = None
    """Why it ended without a status."""
    message: str | None = None

    def ended(self, reason: str | None, message: str | None, status: int | None = None) -> "Run":
        """The first ending counts."""
        if self.ended_at:
            return self
        return replace(self, ended_at=time.time(), reason=reason, message=message, status=status)


def runs_in(saved: Any) -> list[Run]:
    """`saved` is an `orm.Spawner`."""
    return [Run(**each) for each in ((saved and saved.state) or {}).get(STATE_KEY, ())]


class HostsRuns(StopNotice):
    """The records are read from the database each time, because the hub replaces a spawner at will."""

    pvc_name_template: str

    @property
    def gpu_run(self) -> Run | None:
        """The run that the server was started for. It is None once the server has stopped."""
        return next((run for run in runs_in(self.orm_spawner) if run.has_server), None)

    def get_state(self) -> dict[str, Any]:
        state: dict[str, Any] = super().get_state()
        runs = runs_in(self.orm_spawner)
        return {**state, STATE_KEY: list(map(asdict, runs))} if runs else state

    def save_run(self, run: Run) -> None:
        self._save([*(each for each in runs_in(self.orm_spawner) if each.id != run.id), run])

    def forget_run(self, run: Run) -> None:
        self._save([each for each in runs_in(self.orm_spawner) if each.id != run.id])

    def _save(self, runs: list[Run]) -> None:
        # KubeSpawner takes a state without its own keys for one of version 6.
        state = {**(self.orm_spawner.state or super().get_state()), STATE_KEY: list(map(asdict, runs))}
        self.orm_spawner.state = state if runs else {k: v for k, v in state.items() if k != STATE_KEY}
        self.user.db.commit()

    def take_back_from_run(self, reason: str, message: str) -> None:
        """Call it when the server is not running."""
        if run := self.gpu_run:
            self.gpu_stop = None  # Its notice would offer to resume with the run's GPUs, but with no command.
            if not run.owns_server:
                self.orm_spawner.user_options = run.options_before
            self.save_run(replace(run.ended(reason, message), has_server=False))

    async def apply_group_overrides(self) -> None:
        """The first step of every spawn."""
        run = self.gpu_run
        # After a restart of the hub, an open page may resume the run's wait before its client does.
        is_resumed = run and run.owns_server and self.gpu_runtime.controller.kept_for(self.server_key)
        if run and (getattr(self.handler, "run_id", None) == run.id or is_resumed):
            # A run that has ended needs its server again only for its files.
            self.gpu_attempt.declines_gpu = run.ended_at is not None
        else:
            for each in runs_in(self.orm_spawner):  # The server is now its user's own.
                each = each.ended("stopped", "The run's server was stopped.")
                self.save_run(replace(each, has_server=False, owns_server=False))
        await super().apply_group_overrides()

    def run_post_stop_hook(self) -> Any:
        """A hub that exits or starts stops a waiting server too, but keeps its place."""
        if self.gpu_run and not self.gpu_runtime.stored_line.has_tried.is_set():
            return self._finish_stop_once_line_is_read()
        return self._finish_stop()

    async def _finish_stop_once_line_is_read(self) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self.gpu_runtime.stored_line.has_tried.wait(), _LINE_SECONDS)
        await maybe_future(self._finish_stop())

    def _finish_stop(self) -> Any:
        if (run := self.gpu_run) and not self.gpu_runtime.controller.kept_for(self.server_key):
            if (stop := self.gpu_stop) and stop["at"] >= run.began_at:
                when = time.strftime("%d %B at %H:%M UTC", time.gmtime(stop["at"])).lstrip("0")
                self.take_back_from_run(stop["reason"], f"The run's server {told(stop, when)}")
            else:
                self.take_back_from_run("stopped", "The run's server was stopped.")
        return super().run_post_stop_hook()

    async def delete_forever(self) -> None:
        """A run's server takes its own volume with it, and never one that other servers mount too."""
        if any(run.owns_server for run in runs_in(self.orm_spawner)):
            template = self.pvc_name_template
            is_own = self.name in self.pvc_name or (
                _NAMES_THE_SERVER.search(template) and self.pvc_name == expand(self, template)
            )
            # KubeSpawner 7.0 deletes only if the template has one of these, and 7.1 only with the other.
            self.pvc_name_template = "{servername}{user_server}" if is_own else ""
        await super().delete_forever()
