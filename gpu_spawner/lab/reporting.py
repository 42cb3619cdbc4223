"""Tells the hub what the GPUs do, with or without a browser, and passes its answer on to JupyterLab."""

import asyncio
import time
from typing import TYPE_CHECKING, Any

from gpu_spawner.lab.hub import ask_hub, has_no_route
from gpu_spawner.lab.sampler import Sampler
from gpu_spawner.lab.warning import End, StopWarning

if TYPE_CHECKING:  # it needs the `lab` extra
    from gpu_spawner.lab.observer import Observer

# For other extensions. JupyterLab does not reconnect its stream of events while hidden, so ours has its own.
EVENT = "urn:gpu-spawner:idle"
_EVENT_SCHEMA = {
    "$id": EVENT,
    "version": "1",
    "title": "The hub will stop this server because its GPUs are idle",
    "type": "object",
    "properties": {"stop_in": {"title": "Seconds, or null once it will not", "type": ["number", "null"]}},
}
_SLOWEST_RETRY_SECONDS, _NO_ROUTE_SECONDS = 30, 600
# After a longer silence the hub starts its idle clock anew, so an idle warning no longer holds.
_FORGOTTEN_AFTER_REPORTS = 4


class Reporting:
    def __init__(self, serverapp: Any, sampler: Sampler, observer: "Observer", warning: StopWarning) -> None:
        self._serverapp, self._sampler, self._observer = serverapp, sampler, observer
        self._warning = warning
        self._idle_stop_in: float | None = None
        self._forgotten_at = float("-inf")
        self._is_keep_due = False
        self._turn = asyncio.Lock()
        self._task: asyncio.Task[None] | None = None
        serverapp.event_logger.register_event_schema(_EVENT_SCHEMA)

    def start(self) -> None:
        self._task = asyncio.create_task(self._run())

    async def stop(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def report(self, keep: bool = False) -> float:
        """Returns the seconds until the next. Raises if the hub did not take it."""
        async with self._turn:
            report = self._observer.take_report()
            self._is_keep_due |= keep
            try:
                answer = await ask_hub("POST", "activity", {**report, "keep": self._is_keep_due})
            except Exception as error:
                self._observer.put_back(report)
                if has_no_route(error):
                    self._warning.is_watched, self._warning.end = False, None
                    self._warn(None)
                elif self._idle_stop_in is not None and time.monotonic() >= self._forgotten_at:
                    self._warn(None)
                self._warning.announce()
                raise
            interval = float(answer["interval"])
            self._is_keep_due, self._warning.is_watched = False, True
            self._forgotten_at = time.monotonic() + _FORGOTTEN_AFTER_REPORTS * interval
            self._warning.end = _end_in(answer)
            self._warn(answer["stop_in"], answer.get("reason") or "idle")
            self._warning.announce()
            return interval

    async def _run(self) -> None:
        retry = 0.5
        while True:
            await self._sampler.latest()
            try:
                delay, retry = await self.report(), 0.5
                self._sampler.rescan_seconds = delay
            except Exception as error:
                self._serverapp.log.debug("The hub did not take the report of GPU activity: %s", error)
                delay = _NO_ROUTE_SECONDS if has_no_route(error) else retry
                retry = min(2 * retry, _SLOWEST_RETRY_SECONDS)
            await asyncio.sleep(delay)

    def _warn(self, stop_in: float | None, reason: str = "idle") -> None:
        if stop_in is None:
            self._warning.withdraw(self)
        else:
            self._warning.give(self, reason, stop_in)
        idle_stop_in = stop_in if reason == "idle" else None
        if (idle_stop_in, self._idle_stop_in) != (None, None):
            self._serverapp.event_logger.emit(schema_id=EVENT, data={"stop_in": idle_stop_in})
        self._idle_stop_in = idle_stop_in


def _end_in(answer: dict[str, Any]) -> End | None:
    """A hub may be older than its users' images, and then says nothing of an end."""
    if (seconds := answer.get("ends_in")) is None:
        return None
    return End(time.monotonic() + seconds, answer["end_reason"], answer["max_duration"])
