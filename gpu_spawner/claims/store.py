"""Keeps the line in the database, so that it outlives the hub. Nothing waits for these writes."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial

from pydantic import TypeAdapter
from sqlalchemy import delete, insert, select

from gpu_spawner.claims.asks import Ask
from gpu_spawner.claims.claim import Claim, Transition
from gpu_spawner.claims.controller import Controller
from gpu_spawner.store import LedgerError
from gpu_spawner.store.database import Database
from gpu_spawner.store.schema import claims as table
from gpu_spawner.store.threads import in_thread

RETRY_SECONDS = 2
REWRITE_SECONDS = 30
"""The line is written again this often, in case the database has been replaced."""
PAUSE_SECONDS = 0.05
LAST_WRITE_SECONDS = 3

_ASK: TypeAdapter[Ask] = TypeAdapter(Ask)


def read_line(database: Database, log: logging.Logger) -> list[Claim]:
    with database.transaction() as connection:
        rows = connection.execute(select(table).order_by(table.c.joined_at)).all()
    claims = []
    for row in rows:
        try:
            ask = _ASK.validate_json(row.ask)
        except ValueError as error:
            log.error("gpu-spawner cannot read the place in line of %s: %s", row.user_name, error)
            continue
        claims.append(
            Claim(
                row.claim_id,
                row.user_name,
                row.server_name,
                row.gpus,
                "held" if row.held_until else "waiting",
                row.user_id,
                ask,
                row.joined_at,
                row.deadline,
                has_waited=True,
                held_until=row.held_until,
                has_spawn=False,
                is_change=row.is_change,
                starts_by=row.starts_by,
                starts_on=row.starts_on,
            )
        )
    return claims


def write_line(database: Database, claims: Sequence[Claim]) -> None:
    rows = [
        {
            "claim_id": claim.id,
            "user_name": claim.user,
            "user_id": claim.user_id,
            "server_name": claim.server,
            "gpus": claim.gpus,
            "ask": _ASK.dump_json(claim.ask).decode(),
            "joined_at": claim.joined_at,
            "deadline": claim.deadline,
            "held_until": claim.held_until,
            "is_change": claim.is_change,
            "starts_by": claim.starts_by,
            "starts_on": claim.starts_on,
        }
        for claim in claims
        if claim.ask
    ]
    with database.transaction(is_write=True) as connection:
        connection.execute(delete(table))
        if rows:
            connection.execute(insert(table), rows)


def _row_of(claim: Claim | None) -> object:
    """Whatever can change in a claim's row. A claim has one from when it first waits until it has a pod."""
    if claim and claim.has_waited and claim.state in ("waiting", "held", "starting"):
        return (
            claim.id,
            claim.user,
            claim.joined_at,
            claim.deadline,
            claim.held_until,
            claim.starts_by,
            claim.starts_on,
        )
    return None


class StoredLine:
    def __init__(
        self,
        database: Database,
        controller: Controller,
        until_open: Callable[[], Awaitable[None]],
        log: logging.Logger,
    ) -> None:
        """`until_open` waits for the ledger's first try to create or migrate the database."""
        self.has_read = asyncio.Event()
        self.has_tried = asyncio.Event()
        self._database, self._controller, self._log = database, controller, log
        self._is_due = asyncio.Event()
        self._is_failing = self._is_writing = False
        controller.listeners.append(self._note)
        self._task = asyncio.create_task(self._keep(until_open))

    def _note(self, transition: Transition) -> None:
        if _row_of(transition.before) != _row_of(transition.after):
            self._is_due.set()

    async def _keep(self, until_open: Callable[[], Awaitable[None]]) -> None:
        await until_open()
        await self._until_done(self._read)
        try:
            while True:
                with suppress(TimeoutError):
                    async with asyncio.timeout(REWRITE_SECONDS):
                        await self._is_due.wait()
                if self._is_due.is_set() or self._stored():
                    await self._until_done(self._write)
                await asyncio.sleep(PAUSE_SECONDS)
        except asyncio.CancelledError:  # The hub is exiting.
            if self._is_due.is_set() or self._is_writing:
                with suppress(LedgerError, TimeoutError):
                    await asyncio.wait_for(self._write(), LAST_WRITE_SECONDS)
            raise

    async def _until_done(self, job: Callable[[], Awaitable[None]]) -> None:
        while True:
            try:
                await job()
            except Exception as error:
                if not self._is_failing:
                    self._log.error(
                        "gpu-spawner cannot store its line, which a restart of the hub would now lose. %s",
                        error,
                        exc_info=None if isinstance(error, LedgerError) else error,
                    )
                self._is_failing = True
                self.has_tried.set()
                await asyncio.sleep(RETRY_SECONDS)
            else:
                self._is_failing = False
                return

    async def _read(self) -> None:
        if stored := await in_thread(partial(read_line, self._database, self._log)):
            self._controller.restore(stored)
            self._is_due.set()
        self.has_read.set()
        self.has_tried.set()

    async def _write(self) -> None:
        self._is_due.clear()
        self._is_writing = True
        await in_thread(partial(write_line, self._database, self._stored()))
        self._is_writing = False

    def _stored(self) -> list[Claim]:
        return [claim for claim in self._controller.claims.values() if _row_of(claim)]
