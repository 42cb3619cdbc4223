"""Who may wait, for how long, and the standing in line itself."""

import asyncio
import time
from collections.abc import AsyncGenerator
from dataclasses import replace

from gpu_spawner.core.snapshot import Snapshot
from gpu_spawner.core.verdicts import Refusal
from gpu_spawner.core.wording import duration
from gpu_spawner.hub.progress import CANCELLED, POLL_SECONDS, GpuProgress

# KubeSpawner's own timeout strays by a tenth from `start_timeout`, and must not come before ours.
_TIMEOUT_MARGIN = 1.2


class GpuWaiting(GpuProgress):
    @property
    def _has_slow_slot(self) -> bool:
        """A pending spawn counts toward two limits of the hub. Some of each is kept for quick ones."""
        settings, slow = getattr(self.user, "settings", {}), len(self._broker.line) + len(self._broker.slow)
        if (pending := settings.get("concurrent_spawn_limit")) and slow >= pending - max(1, pending // 4):
            return False
        active = settings.get("active_server_limit")
        return not active or slow < active - settings["users"].count_active_users()["active"]

    def _cannot_wait(self, refusal: Refusal) -> Refusal | None:
        """The refusal in full, unless the user will wait and may."""
        config, waiting = self._broker.config, len(self._broker.line)
        has_room = waiting < config.max_waiting and self._has_slow_slot
        if not self.gpu_attempt.wait_until:
            may = self.gpu_attempt.ticket and (has_room or config.pod.scheduler)
            return replace(refusal, instead=f"{refusal.instead} Or wait in line.".strip()) if may else refusal
        if has_room:
            return None
        why = f"The line is full, with {waiting} waiting." if config.max_waiting else "This hub has no line."
        return Refusal("line_full", f"{refusal.cause} {why}", refusal.instead)

    def _allow_time(self, start_timeout: float, startup_seconds: float) -> None:
        """The pod may yet wait: for a machine, in a queue, or for a GPU that was not known to be taken."""
        attempt, broker, config = self.gpu_attempt, self._broker, self._broker.config
        if config.pod.scheduler:
            attempt.wait_until = time.monotonic() + config.max_wait
        elif len(broker.line) + len(broker.slow) >= config.max_waiting:
            attempt.wait_until = None
        if not self._has_slow_slot:
            attempt.wait_until = None
        elif attempt.wait_until or startup_seconds:
            broker.slow.add(attempt.id)
            attempt.start_timeout = start_timeout
            waiting = max(0, (attempt.wait_until or 0) - time.monotonic())
            start_timeout = round(_TIMEOUT_MARGIN * (waiting + startup_seconds + 2 * start_timeout))
        # The hub reads the timeout before KubeSpawner applies any override.
        self._override(start_timeout=start_timeout, slow_spawn_message_threshold=0)

    async def _turns_in_line(self, why: str = "", raw: str = "") -> AsyncGenerator[Snapshot, None]:
        """Stands in line, and yields after each change and at least every second. Ends only by refusing."""
        attempt, broker, ticket = self.gpu_attempt, self._broker, self.gpu_attempt.ticket
        assert ticket
        assert attempt.wait_until
        longest = duration(broker.config.max_wait)
        self._override(slow_spawn_message_threshold=0)  # KubeSpawner's plea for patience would hide the place
        broker.line.join(ticket)
        try:
            while not attempt.is_cancelled and time.monotonic() < attempt.wait_until:
                changed, snapshot = broker.changed, broker.snapshot(ticket)
                place = broker.line.place_of(ticket)
                sentence = f"You are number {place} in line for {ticket.what}. The wait ends after {longest}."
                attempt.tell(f"{why} {sentence}".strip(), raw, self._cancel_url, gpu_place_in_line=place)
                yield snapshot
                await asyncio.sleep(POLL_SECONDS)  # a busy cluster changes all the time
                await asyncio.wait([changed], timeout=1 - POLL_SECONDS)
        finally:
            broker.line.leave(ticket)
        cause = f"You waited {longest} for {ticket.what}, which is the longest that this hub allows. {why}"
        timed_out = Refusal("timed_out", cause.strip(), "Try again later.")
        await self._refuse(CANCELLED if attempt.is_cancelled else timed_out)
