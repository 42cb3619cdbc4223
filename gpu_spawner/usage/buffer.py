"""Keeps ledger records in memory: those that are open, those not yet written, and recent ones."""

import asyncio
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import chain
from operator import add

from gpu_spawner.usage.meters import Meters
from gpu_spawner.usage.period import month_start
from gpu_spawner.usage.rules import Record, week_start

MOST_UNWRITTEN = 20_000


class Buffer:
    def __init__(self) -> None:
        self.open: dict[str, Record] = {}
        self.ended: dict[str, Record] = {}
        self.written: dict[str, Record] = {}
        """The recent records that are in the ledger. Hours and budgets are checked against memory."""
        self._written_meters: Meters | None = None
        """The sums of `written`, until that changes."""
        self.is_due = asyncio.Event()
        """Set when a change should not wait for the next routine write."""
        self.dropped = 0

    def begin(self, record: Record) -> None:
        claim_id = record.claim_id
        if claim_id in self.written:
            self._written_meters = None
        known = self.open.get(claim_id) or self.ended.pop(claim_id, None) or self.written.pop(claim_id, None)
        self.open[claim_id] = replace(known or record, is_open=True)
        self.is_due.set()

    def end(self, claim_id: str, at: float = 0) -> None:
        """Ends a record at `at`, or at the time when its pod was last seen if that is later."""
        record = self.open.pop(claim_id)
        self.ended[claim_id] = replace(record, ended_at=max(at, record.ended_at), is_open=False)
        self.is_due.set()
        if len(self.ended) > MOST_UNWRITTEN:
            del self.ended[next(iter(self.ended))]
            self.dropped += 1

    def change(self, claim_id: str, edit: Callable[[Record], Record]) -> None:
        for records in (self.open, self.ended):
            if claim_id in records:
                records[claim_id] = edit(records[claim_id])

    def change_all(self, edit: Callable[[Record], Record]) -> None:
        for records in (self.open, self.ended, self.written):
            records.update({claim_id: edit(record) for claim_id, record in records.items()})
        self._written_meters = None

    def recover(self, in_ledger: Iterable[Record], from_fallback: Iterable[Record]) -> None:
        """Merges in what earlier hub processes left in the ledger and in the fallback file. Call it once."""
        stored = {record.claim_id: record for record in in_ledger}
        earlier = dict(stored)
        # The fallback's copy is newer and may include the ledger's seconds, so the two are not added.
        for record in from_fallback:
            earlier[record.claim_id] = _joined(earlier.get(record.claim_id, record), record, max)
        for claim_id, record in earlier.items():
            if own := self.open.pop(claim_id, None) or self.ended.pop(claim_id, None):
                record = _joined(record, own, add)
            closed = self.written if record is stored.get(claim_id) else self.ended
            (self.open if record.is_open else closed)[claim_id] = record
        self._written_meters = None

    def settle(self, written: Iterable[Record], now: float) -> None:
        """Notes that these records are in the ledger, and forgets those that are no longer recent."""
        for record in written:
            if self.ended.get(record.claim_id) is record:
                self.written[record.claim_id] = self.ended.pop(record.claim_id)
        week, month = week_start(now), month_start(now)
        self.written = {key: each for key, each in self.written.items() if each.is_recent(week, month)}
        self._written_meters = None

    def learn(self, ended: Iterable[Record]) -> None:
        """Adds records that have appeared in the ledger, for example because a backup was restored."""
        for record in ended:
            if record.claim_id not in self.open and record.claim_id not in self.ended:
                self.written.setdefault(record.claim_id, record)
        self._written_meters = None

    def meters(self, now: float) -> Meters:
        written = self._written_meters
        if not written or (written.week, written.month) != (week_start(now), month_start(now)):
            written = self._written_meters = Meters(self.written.values(), now)
        return Meters(chain(self.open.values(), self.ended.values()), now, written)


def _joined(old: Record, new: Record, combine: Callable[[float, float], float]) -> Record:
    """Merges the records that two hub processes kept of the same grant."""
    return replace(
        old,
        ended_at=max(old.ended_at, new.ended_at),
        is_open=new.is_open,
        known_seconds=combine(old.known_seconds, new.known_seconds),
        busy_seconds=combine(old.busy_seconds, new.busy_seconds),
        idle_stop_at=old.idle_stop_at or new.idle_stop_at,
        idle_dry_run_at=old.idle_dry_run_at or new.idle_dry_run_at,
    )
