"""Writes the records in the hub's memory to the ledger, and retries while the database is down."""

import asyncio
import logging
import time
from contextlib import suppress
from functools import partial

from gpu_spawner.store import LedgerError, NoAnswer
from gpu_spawner.store.threads import in_thread
from gpu_spawner.usage.buffer import MOST_UNWRITTEN, Buffer
from gpu_spawner.usage.fallback import Fallback
from gpu_spawner.usage.queries import Store
from gpu_spawner.usage.recorder import Recorder
from gpu_spawner.usage.rules import Record
from gpu_spawner.usage.upkeep import Upkeep

WRITE_SECONDS = 30
"""How often running servers are written. A crash can lose at most this much of their time."""
RETRY_SECONDS = 5
HUNG_SECONDS = 15
BRIEF_SECONDS = 3
"""How long to wait for the first read, for the last write at exit, and for a write before a report."""
FRESH_SECONDS = 1
"""Reports trigger at most one write in this time."""


class Writer:
    def __init__(
        self,
        store: Store,
        fallback: Fallback,
        buffer: Buffer,
        recorder: Recorder,
        upkeep: Upkeep,
        log: logging.Logger,
    ) -> None:
        self.is_writing = True
        """False after a write fails or hangs, until another succeeds."""
        self.has_read = asyncio.Event()
        self.has_tried = asyncio.Event()
        self._store, self._fallback, self._log = store, fallback, log
        self._buffer, self._recorder, self._upkeep = buffer, recorder, upkeep
        self._next_write = asyncio.Event()
        self._fresh_until = 0.0
        self._has_told_of_loss = False
        asyncio.get_running_loop().call_later(BRIEF_SECONDS, self.has_tried.set)

    async def catch_up(self) -> None:
        """Triggers a write and waits briefly for it, so that a report includes the running servers."""
        if self.is_writing and (self._buffer.is_due.is_set() or time.monotonic() > self._fresh_until):
            self._buffer.is_due.set()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._next_write.wait(), BRIEF_SECONDS)

    async def keep_writing(self) -> None:
        try:
            from_fallback = await self._fallback.read()
            while True:
                await self._try_to_write(from_fallback)
                if self.is_writing:
                    with suppress(TimeoutError):
                        async with asyncio.timeout(WRITE_SECONDS):
                            await self._buffer.is_due.wait()
                else:
                    await asyncio.sleep(RETRY_SECONDS)
        except asyncio.CancelledError:  # The hub is exiting, and may just have stopped its servers.
            await self._write_last()
            raise

    async def keep_fallback(self) -> None:
        """Saves records to the fallback file during an outage.

        It has its own task, as `keep_writing` can hang.
        """
        while True:
            await asyncio.sleep(RETRY_SECONDS)
            if not self.is_writing:
                await self._fallback.save(self._recorder.current())
            if self._buffer.dropped and not self._has_told_of_loss:
                self._has_told_of_loss = True
                self._log.error(
                    "gpu-spawner has %d records that it could not write, and now loses the oldest.",
                    MOST_UNWRITTEN,
                )

    async def _try_to_write(self, from_fallback: list[Record]) -> None:
        done, self._next_write = self._next_write, asyncio.Event()
        self._buffer.is_due.clear()
        self._fresh_until = 0
        hung = asyncio.get_running_loop().call_later(HUNG_SECONDS, self._fail, NoAnswer(self._store.name))
        try:
            # Reading is a separate step, so that it works even if a full disk makes the write fail.
            if not self.has_read.is_set():
                await self._take_over(from_fallback)
            await self._write()
        except Exception as error:
            self._fail(error)
        else:
            if not self.is_writing:
                self._log.info("gpu-spawner writes its ledger again, and has caught up.")
            self.is_writing = True
            self._has_told_of_loss, self._buffer.dropped = False, 0
            self._fresh_until = time.monotonic() + FRESH_SECONDS
        finally:
            hung.cancel()
            done.set()
            self.has_tried.set()
        if self.is_writing:
            await self._fallback.remove()

    async def _take_over(self, from_fallback: list[Record]) -> None:
        await self._upkeep.open()
        store, now = self._store, time.time()
        in_ledger = await in_thread(lambda: store.read(only_open=True) + store.recent(now))
        self._recorder.recover(in_ledger, from_fallback)
        self.has_read.set()

    async def _write(self) -> None:
        current, now = self._recorder.current(), time.time()
        await in_thread(partial(self._store.write, current))
        self._buffer.settle(current, now)
        await self._upkeep.restore(now)
        await self._upkeep.follow_users()

    async def _write_last(self) -> None:
        current = self._recorder.current()
        if self.has_read.is_set():
            with suppress(LedgerError, TimeoutError):
                await asyncio.wait_for(self._write(), BRIEF_SECONDS)
                return
        with suppress(TimeoutError):
            await asyncio.wait_for(self._fallback.save(current), BRIEF_SECONDS)

    def _fail(self, error: Exception) -> None:
        if self.is_writing:
            self._log.error(
                "gpu-spawner cannot write its ledger. Servers start as usual, and their records are kept "
                "until it can. %s",
                error,
                exc_info=None if isinstance(error, LedgerError) else error,
            )
        self.is_writing = False
