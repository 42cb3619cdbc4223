"""The records that the hub has in memory: those that are open, and those that have yet to be written."""

import asyncio
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from operator import add

from gpu_spawner.core.records import Record, week_start

MOST_UNWRITTEN = 20_000


class Books:
    def __init__(self) -> None:
        self.open: dict[str, Record] = {}
        self.ended: dict[str, Record] = {}
        self.is_due = asyncio.Event()
        """Set when a change should not wait for the next routine write."""
        self.dropped = 0
        self.week = 0.0
        """The start of the week for which the written hours are known."""
        self._written_hours: Mapping[str, float] = {}

    def begin(self, record: Record) -> None:
        known = self.open.get(record.claim_id) or self.ended.pop(record.claim_id, None)
        self.open[record.claim_id] = replace(known or record, is_open=True)
        self.is_due.set()

    def end(self, claim_id: str, at: float = 0) -> None:
        """At that time, or when it was last known to be there if that is later."""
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

    def recover(self, left_open: Iterable[Record], spared: Iterable[Record]) -> None:
        """Takes over what earlier hubs left in the ledger and in the spare file. Call it once."""
        earlier = {record.claim_id: record for record in left_open}
        for record in spared:  # a later copy, whose seconds may include the ledger's
            earlier[record.claim_id] = _joined(earlier.get(record.claim_id, record), record, max)
        for claim_id, record in earlier.items():
            if own := self.open.get(claim_id) or self.ended.get(claim_id):
                record = _joined(record, own, add)
            (self.open if record.is_open else self.ended)[claim_id] = record

    def settle(self, written: Iterable[Record], week: float, hours: Mapping[str, float]) -> None:
        """`hours` is what each user's ended records in the database come to since `week`, with `written`."""
        for record in written:
            if self.ended.get(record.claim_id) is record:
                del self.ended[record.claim_id]
        self.week, self._written_hours = week, hours

    def hours_this_week(self, user: str, now: float) -> float:
        week = week_start(now)
        own = [record for record in (*self.open.values(), *self.ended.values()) if record.user == user]
        written = self._written_hours.get(user, 0) if week == self.week else 0
        return written + sum(record.hours(week, now) for record in own)


def _joined(old: Record, new: Record, combine: Callable[[float, float], float]) -> Record:
    """Two hubs' records of one grant."""
    return replace(
        old,
        ended_at=max(old.ended_at, new.ended_at),
        is_open=new.is_open,
        known_seconds=combine(old.known_seconds, new.known_seconds),
        busy_seconds=combine(old.busy_seconds, new.busy_seconds),
        idle_stop_at=old.idle_stop_at or new.idle_stop_at,
        idle_dry_run_at=old.idle_dry_run_at or new.idle_dry_run_at,
    )
