"""What the user hears while a server starts: the progress events, and a refusal."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from typing import Any, NoReturn
from urllib.parse import urlencode

from jupyterhub.utils import url_path_join

from gpu_spawner.core.verdicts import Refusal
from gpu_spawner.hub import compat
from gpu_spawner.hub.attempt import Attempt
from gpu_spawner.hub.metrics import count_refusal
from gpu_spawner.hub.reclaimed import ReclaimNotice

CANCEL_ROUTE = "/gpu/cancel"
CANCELLED = Refusal("cancelled", "You cancelled the start of this server.")
POLL_SECONDS = 0.2


class GpuProgress(ReclaimNotice):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._broker = self.gpu_runtime.broker
        self.gpu_attempt = Attempt()

    async def progress(self) -> AsyncIterator[dict[str, Any]]:
        """The site's and KubeSpawner's events, with ours in place of a GPU pod's raw ones."""
        attempt, told = self.gpu_attempt, 0
        async with aclosing(super().progress()) as theirs:
            upcoming: asyncio.Future[Any] | None = asyncio.ensure_future(anext(theirs, None))
            try:
                while True:
                    if attempt is not self.gpu_attempt:
                        attempt, told = self.gpu_attempt, 0
                    while told < len(attempt.news):
                        told += 1
                        yield attempt.news[told - 1]
                    if not upcoming:
                        if attempt.is_over or not self._spawn_pending:
                            return
                        await asyncio.sleep(POLL_SECONDS)
                    elif (await asyncio.wait([upcoming], timeout=POLL_SECONDS))[0]:
                        event, upcoming = upcoming.result(), None
                        if event is not None:
                            if not ("raw_event" in event and (attempt.ticket or attempt.placed_by)):
                                yield event
                            upcoming = asyncio.ensure_future(anext(theirs, None))
            finally:
                if upcoming:
                    upcoming.cancel()
                    await asyncio.wait([upcoming])

    @property
    def _cancel_url(self) -> str:
        if not self.has_gpu_routes:
            return str(url_path_join(self.hub.base_url, "home"))  # it has a button to stop the server
        query = urlencode({"user": self.user.name, "server": self.name, "attempt": self.gpu_attempt.id})
        return f"{url_path_join(self.hub.base_url, CANCEL_ROUTE)}?{query}"

    def _override(self, **settings: object) -> None:
        """For the rest of this spawn, whatever its profile says."""
        self.gpu_attempt.overrides |= {key: value for key, value in settings.items() if self.has_trait(key)}
        self._apply_overrides(self.gpu_attempt.overrides)

    async def _refuse(self, refusal: Refusal) -> NoReturn:
        count_refusal(refusal.reason)
        self._broker.release(self.gpu_attempt.id)
        # The hub polls as it cleans up, and meanwhile its progress route answers "not starting" instead of
        # with the refusal. Only the first poll has to wait, for KubeSpawner's pod list: get that done here.
        with suppress(Exception):
            await self.poll()
        compat.exempt_from_failure_limit(self)
        raise compat.refusal_error(refusal) from None

    async def _start_reflector(self, kind: str, *args: Any, **kwargs: Any) -> Any:
        """A refusal cancels `progress` at once. If that was starting the events reflector, which all spawners
        share, KubeSpawner would leave it half started, and every later spawn would wait for it in vain."""
        key, start_theirs = self._get_reflector_key(kind), super()._start_reflector

        async def start() -> Any:
            # With no `await` before KubeSpawner swaps them, or a poll could find a second one, still empty.
            if not self._should_replace(old := self.reflectors.get(key)):
                return await start_theirs(kind, *args, **kwargs)
            try:
                return await start_theirs(kind, *args, **kwargs | {"replace": True})
            except Exception:
                self.reflectors[key] = old  # to an empty one, every server would seem to have stopped
                raise

        # A shield yields to the event loop, which the poll after a refusal must not do: see `_refuse`.
        reflector = self.reflectors.get(key)
        is_loaded = reflector and reflector.first_load_future.done() and not self._should_replace(reflector)
        return await (start() if is_loaded else asyncio.shield(start()))

    def _should_replace(self, reflector: Any) -> bool:
        """Whether an outage that is over has ended its watch.

        KubeSpawner replaces it only when its own timeout ends a spawn, and for a GPU ours comes first.
        """
        has_tried = reflector and reflector.first_load_future.done()
        is_dead = has_tried and (not reflector.watch_task or reflector.watch_task.done())
        return bool(is_dead and self._broker.is_watching_servers)
