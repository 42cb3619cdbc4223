"""Follows this server's wait for a GPU. It asks the hub once for all pages, and only while one listens."""

import asyncio
import json
import logging
import math
import os
import time
from contextlib import suppress
from datetime import datetime
from typing import Any

from gpu_spawner.lab.finishing import Finishing
from gpu_spawner.lab.hub import ask_hub, has_no_route
from gpu_spawner.lab.warning import Listener

# A wait begins on a page of the hub, and the page that the user comes back to has the hub asked at once.
_RARELY_SECONDS = 120
# Pages hear something this often. A proxy would close a silent connection, and a page could not trust one.
_REPEAT_SECONDS = 30


def seconds_until(moment: str | None) -> float | None:
    """Pages are given seconds and not times, because a browser's clock may be wrong."""
    if moment is None:
        return None
    return round(max(0, datetime.fromisoformat(moment).timestamp() - time.time()), 1)


def _seconds_until_minute(moment: str | None) -> float | None:
    """Until the next whole minute from that moment. None once that has passed, as while the hub is down."""
    if moment is None:
        return None
    seconds = 60 * math.ceil(datetime.fromisoformat(moment).timestamp() / 60) - time.time()
    return round(seconds, 1) if seconds > 0 else None


class Change:
    def __init__(self, finishing: Finishing | None, interval: float, log: logging.Logger) -> None:
        self.finishing, self._interval, self._log = finishing, interval, log
        self.answer: dict[str, Any] | None = None
        """The hub's last. None if it has given none, or has no such route."""
        self._listeners: set[Listener] = set()
        self._asked_at = float("-inf")
        self._is_due = False
        self._turn, self._wake = asyncio.Lock(), asyncio.Event()
        self._task: asyncio.Task[None] | None = None
        if finishing:
            finishing.on_change = self._announce

    def listen(self, listener: Listener) -> None:
        """The listener first hears of a fresh answer, because the last may be from before a change."""
        self._listeners.add(listener)
        self._task = self._task or asyncio.create_task(self._run())
        self._is_due = True
        self._wake.set()

    def unlisten(self, listener: Listener) -> None:
        self._listeners.discard(listener)
        if not self._listeners:
            self.close()

    def close(self) -> None:
        if self._task:
            self._task.cancel()
            self._task = None

    async def refresh(self) -> None:
        """Raises if the hub does not answer. All who call during one question share the next."""
        called_at = time.monotonic()
        async with self._turn:
            if self._asked_at > called_at:
                return
            began_at = time.monotonic()
            try:
                self.answer = await ask_hub("GET", "change")
            except Exception as error:
                if not has_no_route(error):
                    raise
                self.answer = None
            self._asked_at = began_at
        self._announce()
        self._wake.set()  # the pace may be another now

    async def leave(self) -> None:
        await ask_hub("DELETE", "change")
        await self.refresh()

    async def forget_message(self) -> None:
        """The hub has one route for this and for leaving, and the user may have joined again."""
        await self.refresh()
        if self.answer and self.answer["state"] == "none" and self.answer["message"]:
            await self.leave()

    def message(self) -> bytes:
        if not (answer := self.answer):
            return b"null"
        finishing = self.finishing
        return json.dumps(
            {
                "user": os.environ["JUPYTERHUB_USER"],
                "server": os.environ.get("JUPYTERHUB_SERVER_NAME", ""),
                **{key: answer[key] for key in ("state", "place", "what", "message", "has_gpu")},
                "held_seconds": seconds_until(answer["held_until"]),
                "start_seconds": _seconds_until_minute(answer["estimated_start"]),
                "release": finishing and {"is_on": finishing.is_on, "problem": finishing.problem},
            }
        ).encode()

    def _announce(self) -> None:
        message = self.message()
        for listener in list(self._listeners):
            listener(message)

    def _is_under_way(self) -> bool:
        return bool(self.answer and self.answer["state"] != "none")

    async def _run(self) -> None:
        while True:
            self._wake.clear()
            period = self._interval if self._is_under_way() else _RARELY_SECONDS
            if self._is_due or time.monotonic() >= self._asked_at + period:
                self._is_due = False
                try:
                    await self.refresh()
                    continue
                except Exception as error:
                    self._log.debug("The hub did not say whether this server waits for a GPU: %s", error)
                    self._is_due = True
            with suppress(TimeoutError):
                async with asyncio.timeout(self._interval if self._is_under_way() else _REPEAT_SECONDS):
                    await self._wake.wait()
                    continue
            if self._is_due or not self._is_under_way():
                self._announce()
