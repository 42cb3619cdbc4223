"""The ledger, as the rest of the hub uses it. Only reports wait for the database."""

import asyncio
import logging
import time
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from pathlib import Path

from gpu_spawner.claims.controller import Controller
from gpu_spawner.store import NoAnswer
from gpu_spawner.store.threads import Result, in_thread
from gpu_spawner.usage.buffer import Buffer
from gpu_spawner.usage.fallback import Fallback
from gpu_spawner.usage.meters import Meters
from gpu_spawner.usage.queries import Store
from gpu_spawner.usage.recorder import Recorder
from gpu_spawner.usage.reports import Row
from gpu_spawner.usage.rules import Record
from gpu_spawner.usage.upkeep import Upkeep
from gpu_spawner.usage.writer import Writer

READ_SECONDS = 15
MOST_READERS = 2


class Ledger:
    """Records who holds GPUs, and reports on it. Times are in seconds since 1970, as from `time.time()`."""

    def __init__(
        self,
        store: Store,
        fallback_file: Path,
        controller: Controller,
        log: logging.Logger,
        former_file: Path | None = None,
    ) -> None:
        """If `former_file` holds a ledger from an earlier release, its records are moved into `store`."""
        self.store = store
        self._buffer = Buffer()
        self._recorder = Recorder(controller, self._buffer)
        self._upkeep = Upkeep(store, former_file, self._buffer, controller.cluster.roster, log)
        self._writer = Writer(
            store, Fallback(fallback_file, log), self._buffer, self._recorder, self._upkeep, log
        )
        self._readers = asyncio.Semaphore(MOST_READERS)
        jobs = self._recorder.keep_looking, self._writer.keep_writing, self._writer.keep_fallback
        self._tasks = [asyncio.create_task(job()) for job in jobs]

    @property
    def is_writing(self) -> bool:
        return self._writer.is_writing

    @property
    def has_read(self) -> bool:
        """Whether the ledger has been read. Until then, `meters` misses hours from before the restart."""
        return self._writer.has_read.is_set()

    @property
    def lost_at(self) -> float | None:
        """When this hub last found that the ledger had been deleted, or replaced with an older one."""
        return self._upkeep.lost_at

    @property
    def unwritten(self) -> int:
        """The number of records that have ended but are not in the ledger yet."""
        return len(self._buffer.ended)

    async def first_read(self) -> None:
        """Waits for the first attempt to read the ledger. It only has to wait just after start-up."""
        await self._writer.has_tried.wait()

    async def until_read(self) -> None:
        await self._writer.has_read.wait()

    def add_activity(self, claim_id: str, seconds: float, utilization: float) -> None:
        def add(record: Record) -> Record:
            return replace(
                record,
                known_seconds=record.known_seconds + seconds,
                busy_seconds=record.busy_seconds + seconds * utilization,
            )

        self._buffer.change(claim_id, add)

    def mark_idle(self, claim_id: str, dry_run: bool) -> None:
        """Records an idle stop. Call it before the server is stopped."""

        def mark(record: Record) -> Record:
            if dry_run:
                return replace(record, idle_dry_run_at=record.idle_dry_run_at or time.time())
            return replace(record, idle_stop_at=record.idle_stop_at or time.time())

        self._buffer.change(claim_id, mark)
        self._buffer.is_due.set()

    def meters(self, now: float) -> Meters:
        """Returns the hours that users have used by now, and what accounts have spent."""
        self._recorder.look()  # This ends the records of pods that disappeared while the hub was down.
        return self._buffer.meters(now)

    async def usage(
        self, by: str, since: float, until: float, users: Collection[str] | None = None
    ) -> list[Row]:
        """Reports usage, including running servers. `users=None` means everyone. Raises `LedgerError`."""
        await self._writer.catch_up()
        return await self.read(lambda store: store.usage(by, since, until, users))

    async def read(self, query: Callable[[Store], Result]) -> Result:
        """Runs a query in a thread. It sees running servers as of the last write. Raises `LedgerError`."""
        try:
            async with asyncio.timeout(READ_SECONDS):
                await self._readers.acquire()
                reading = in_thread(partial(query, self.store))
                # The slot is released only when the thread ends, so that a hung database cannot make threads
                # pile up.
                reading.add_done_callback(lambda _: self._readers.release())
                return await asyncio.shield(reading)
        except TimeoutError:
            raise NoAnswer(self.store.name) from None
