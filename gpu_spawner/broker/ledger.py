"""The hub's side of the ledger. Nothing waits for the database but a report."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from functools import partial

from gpu_spawner.broker.books import MOST_UNWRITTEN, Books
from gpu_spawner.broker.broker import Broker
from gpu_spawner.broker.recorder import Recorder
from gpu_spawner.broker.threads import Result, in_thread
from gpu_spawner.core.hours import Row, Span
from gpu_spawner.core.records import Record, week_start
from gpu_spawner.store import LedgerError
from gpu_spawner.store.database import Store

WRITE_SECONDS = 30
"""How often running servers are written, and so the most of their time that a crash can lose."""
RETRY_SECONDS = 5
HUNG_SECONDS = 15
BRIEF_SECONDS = 3
"""The wait for the first read, for the last write, and for a write before a report."""
FRESH_SECONDS = 1
MOST_READERS = 2


class Ledger:
    """Times are in seconds since 1970, as from `time.time()`."""

    def __init__(self, store: Store, broker: Broker, log: logging.Logger) -> None:
        self.is_writing = True
        """False from a write that fails or hangs, until one succeeds."""
        self.has_read = False
        """Until then, `hours_this_week` knows only of the servers that this hub has seen."""
        self._store, self._log = store, log
        self._books = Books()
        self._is_due, self._has_tried = asyncio.Event(), asyncio.Event()
        self._next_write = asyncio.Event()
        self._recorder = Recorder(broker, self._books, self._is_due.set)
        self._readers = asyncio.Semaphore(MOST_READERS)
        self._fresh_until = 0.0
        self._has_news = self._has_told_of_loss = False
        asyncio.get_running_loop().call_later(BRIEF_SECONDS, self._has_tried.set)
        self._tasks = [asyncio.create_task(self._keep_writing()), asyncio.create_task(self._keep_looking())]

    @property
    def unwritten(self) -> int:
        """The records that have ended, and are only in memory."""
        return len(self._books.ended)

    def add_activity(self, claim_id: str, known_seconds: float, busy_seconds: float) -> None:
        if not (math.isfinite(known_seconds + busy_seconds) and known_seconds > 0):
            return
        self._has_news = True
        self._books.change(
            claim_id,
            lambda record: replace(
                record,
                known_seconds=record.known_seconds + known_seconds,
                busy_seconds=record.busy_seconds + min(max(0, busy_seconds), known_seconds),
            ),
        )

    def mark_idle(self, claim_id: str, dry_run: bool) -> None:
        """Call it before the server is stopped."""

        def mark(record: Record) -> Record:
            if dry_run:
                return replace(record, idle_dry_run_at=record.idle_dry_run_at or time.time())
            return replace(record, idle_stop_at=record.idle_stop_at or time.time())

        self._books.change(claim_id, mark)
        self._is_due.set()

    def hours_this_week(self, user: str) -> float:
        self._recorder.look()  # or a pod that went while no hub ran might still count as running
        return self._books.hours_this_week(user, time.time())

    async def first_read(self) -> None:
        """Returns at once, except in the first moments after start-up."""
        await self._has_tried.wait()

    async def usage(
        self, by: str, since: float, until: float, users: Collection[str] | None = None
    ) -> list[Row]:
        """Everyone's, if `users` is None. Raises LedgerError."""
        return await self._read(partial(self._store.usage, by, since, until, users))

    async def over_time(self, since: float, until: float, buckets: int) -> list[Span]:
        """Raises LedgerError."""
        return await self._read(partial(self._store.over_time, since, until, buckets))

    async def _read(self, query: Callable[[], Result]) -> Result:
        if self.is_writing and (
            self._has_news or self._is_due.is_set() or time.monotonic() > self._fresh_until
        ):
            self._is_due.set()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._next_write.wait(), BRIEF_SECONDS)
        try:
            async with asyncio.timeout(HUNG_SECONDS):
                await self._readers.acquire()
                reading = in_thread(query)
                # Only once the thread has ended, so that a database that hangs cannot pile them up.
                reading.add_done_callback(lambda _: self._readers.release())
                return await asyncio.shield(reading)
        except TimeoutError:
            raise self._no_answer from None

    @property
    def _no_answer(self) -> LedgerError:
        return LedgerError(f"The ledger at {self._store.name} does not answer.")

    async def _keep_looking(self) -> None:
        while True:
            self._recorder.look()
            if self._books.dropped and not self._has_told_of_loss:
                self._has_told_of_loss = True
                self._log.error(
                    "gpu-spawner has %d records that it could not write, and now loses the oldest.",
                    MOST_UNWRITTEN,
                )
            await asyncio.sleep(1)

    async def _keep_writing(self) -> None:
        try:
            while True:
                if not await self._try_to_write():
                    await asyncio.sleep(RETRY_SECONDS)
                    continue
                with suppress(TimeoutError):
                    async with asyncio.timeout(WRITE_SECONDS):
                        await self._is_due.wait()
        except asyncio.CancelledError:  # the hub is exiting, and may just have stopped its servers
            if self.has_read:
                last = in_thread(partial(self._store.write, self._recorder.current()))
                await asyncio.wait([last], timeout=BRIEF_SECONDS)
            raise

    async def _try_to_write(self) -> bool:
        done, self._next_write = self._next_write, asyncio.Event()
        self._is_due.clear()
        self._fresh_until, self._has_news = 0, False
        hung = asyncio.get_running_loop().call_later(HUNG_SECONDS, self._fail, self._no_answer)
        try:
            await self._write()
        except Exception as error:
            self._fail(error)
        else:
            if not self.is_writing:
                self._log.info("gpu-spawner writes its ledger again, and has caught up.")
            self.is_writing, self._has_told_of_loss, self._books.dropped = True, False, 0
        finally:
            hung.cancel()
            done.set()
            self._has_tried.set()
        return self.is_writing

    async def _write(self) -> None:
        store, week = self._store, week_start(time.time())
        if not self.has_read:  # apart from the write, which a full disk would refuse
            stored, hours = await in_thread(lambda: (store.read(only_open=True), store.ended_hours(week)))
            self._recorder.recover(stored)
            self._books.settle((), week, hours)
            self.has_read = True
        current = self._recorder.current()
        await in_thread(partial(store.write, current))
        self._books.settle(current, week, await in_thread(partial(store.ended_hours, week)))
        self._fresh_until = time.monotonic() + FRESH_SECONDS

    def _fail(self, error: Exception) -> None:
        if self.is_writing:
            self._log.error(
                "gpu-spawner cannot write its ledger. Servers start as usual, and their records are kept in "
                "memory until it can. %s",
                error,
                exc_info=None if isinstance(error, LedgerError) else error,
            )
        self.is_writing = False
