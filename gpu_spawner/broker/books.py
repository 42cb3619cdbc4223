"""The records that the hub has in memory: those that are open, and those that have yet to be written."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from gpu_spawner.core.records import Record, week_start

MOST_UNWRITTEN = 20_000


class Books:
    def __init__(self) -> None:
        self.open: dict[str, Record] = {}
        self.ended: dict[str, Record] = {}
        self.dropped = 0
        self._week = 0.0
        self._written_hours: Mapping[str, float] = {}

    def begin(self, record: Record) -> None:
        known = self.open.get(record.claim_id) or self.ended.pop(record.claim_id, None)
        self.open[record.claim_id] = replace(known or record, is_open=True)

    def end(self, claim_id: str, at: float = 0) -> None:
        """At that time, or when it was last known to be there if that is later."""
        record = self.open.pop(claim_id)
        self.ended[claim_id] = replace(record, ended_at=max(at, record.ended_at), is_open=False)
        if len(self.ended) > MOST_UNWRITTEN:
            del self.ended[next(iter(self.ended))]
            self.dropped += 1

    def change(self, claim_id: str, edit: Callable[[Record], Record]) -> None:
        for records in (self.open, self.ended):
            if claim_id in records:
                records[claim_id] = edit(records[claim_id])

    def recover(self, stored: Iterable[Record]) -> None:
        """Takes over the records that an earlier hub left open. Call it once, before the first write."""
        for old in stored:
            records = self.ended if old.claim_id in self.ended else self.open
            records[old.claim_id] = _continued(old, records[old.claim_id]) if old.claim_id in records else old

    def settle(self, written: Iterable[Record], week: float, hours: Mapping[str, float]) -> None:
        """`hours` is what each user's ended records in the database come to since `week`, with `written`."""
        for record in written:
            if self.ended.get(record.claim_id) is record:
                del self.ended[record.claim_id]
        self._week, self._written_hours = week, hours

    def hours_this_week(self, user: str, now: float) -> float:
        week = week_start(now)
        own = (r for records in (self.open, self.ended) for r in records.values() if r.user == user)
        written = self._written_hours.get(user, 0) if week == self._week else 0
        return written + sum(record.hours(week, now) for record in own)


def _continued(old: Record, new: Record) -> Record:
    return replace(
        old,
        ended_at=max(old.ended_at, new.ended_at),
        is_open=new.is_open,
        known_seconds=old.known_seconds + new.known_seconds,
        busy_seconds=old.busy_seconds + new.busy_seconds,
        idle_stop_at=old.idle_stop_at or new.idle_stop_at,
        idle_dry_run_at=old.idle_dry_run_at or new.idle_dry_run_at,
    )
