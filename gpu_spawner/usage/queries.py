"""Reads and writes the ledger. Each call is one transaction."""

import json
from collections.abc import Collection, Mapping
from functools import cache
from typing import Any

from sqlalchemy import ColumnElement, Connection, func, select, true, update
from sqlalchemy.dialects import mysql, postgresql, sqlite

from gpu_spawner.store.database import Database
from gpu_spawner.store.schema import records, version_of
from gpu_spawner.usage import sums
from gpu_spawner.usage.period import month_start
from gpu_spawner.usage.reports import Hours, Row, Summary
from gpu_spawner.usage.rules import Holding, Record, week_start

_IS_OPEN = records.c.is_open == true()  # SQLite uses the index only if the column is compared explicitly.


Owner = tuple[str, str | None]
"""A user's name and id."""


class Store(Database):
    def open(self) -> None:
        """Creates or migrates the ledger, as any other call would."""
        with self.transaction():
            pass

    def write(self, current: Collection[Record]) -> None:
        """Saves these records, and closes every open record that is not among them. It is safe to repeat."""
        with self.transaction(is_write=True) as connection:
            connection.execute(update(records).where(_IS_OPEN).values(is_open=False))
            _add(connection, current)

    def add(self, more: Collection[Record]) -> None:
        """Saves these records without closing any others."""
        with self.transaction(is_write=True) as connection:
            _add(connection, more)

    def read(self, only_open: bool = False) -> list[Record]:
        return self._read(_IS_OPEN if only_open else true())

    def recent(self, now: float) -> list[Record]:
        """Returns the records that have ended, and that count against hours or a budget."""
        return self._read(_is_recent(now))

    def recent_claims(self, now: float) -> set[str]:
        with self.transaction() as connection:
            return set(connection.scalars(select(records.c.claim_id).where(_is_recent(now))))

    def owners(self) -> list[Owner]:
        with self.transaction() as connection:
            found = connection.execute(select(records.c.user_name, records.c.user_id).distinct())
            return [(name, user_id) for name, user_id in found]

    def change_owners(self, changes: Mapping[Owner, Owner]) -> None:
        with self.transaction(is_write=True) as connection:
            for (name, user_id), (new_name, new_id) in changes.items():
                theirs = update(records).where(records.c.user_name == name, records.c.user_id == user_id)
                connection.execute(theirs.values(user_name=new_name, user_id=new_id))

    def usage(self, by: str, since: float, until: float, users: Collection[str] | None = None) -> list[Row]:
        """Reports usage; `users=None` means everyone.

        It works on any schema version, so it can read old backups.
        """
        with self.transaction(may_be_older=True) as connection:
            version = version_of(connection)
            return sums.usage(connection, by, since, until, users, version) if since < until else []

    def summary(self, since: float, until: float) -> Summary:
        with self.transaction() as connection:
            return sums.summary(connection, since, until)

    def over_time(
        self, since: float, until: float, spans: int, grid: tuple[float, float] | None = None
    ) -> list[Hours]:
        """Divides the period into `spans` equal parts, and returns the hours in each.

        With `grid`, that longer period is divided instead, and its first and last part may be incomplete.
        """
        with self.transaction() as connection:
            return sums.over_time(connection, since, until, spans, grid or (since, until))

    def _read(self, which: ColumnElement[bool]) -> list[Record]:
        query = select(records).where(which).order_by(records.c.started_at)
        with self.transaction() as connection:
            return [_from_row(row) for row in connection.execute(query).mappings()]


def _is_recent(now: float) -> ColumnElement[bool]:
    """The same as `Record.is_recent`."""
    c, week = records.c, week_start(now)
    counts = (c.ended_at > week) | (c.account.is_not(None) & c.price.is_not(None))
    # Written with `IS NOT`, so that SQLite uses the index on `ended_at`. It would otherwise use the index on
    # `is_open`, which nearly every row matches.
    return (c.ended_at > min(week, month_start(now))) & counts & c.is_open.is_not(True)


def _add(connection: Connection, more: Collection[Record]) -> None:
    if more:
        connection.execute(_upsert(connection.dialect.name), list(map(_to_row, more)))


@cache
def _upsert(dialect: str) -> Any:
    """Builds an upsert that can only extend a record, so a hub with less information cannot shorten it."""
    insert: Any = sqlite.insert(records)
    if dialect == "postgresql":
        # SQLAlchemy sends many rows in one round trip only if the statement has RETURNING.
        insert = postgresql.insert(records).returning(records.c.claim_id)
    if is_mysql := dialect in ("mysql", "mariadb"):
        insert = mysql.insert(records)
    old, new = records.c, insert.inserted if is_mysql else insert.excluded
    values = {name: new[name] for name in ("model", "mode", "mig_profile", "cards", "is_open")}
    values["started_at"] = sums.least(old.started_at, new.started_at)
    for name in ("ended_at", "known_seconds", "busy_seconds"):
        values[name] = func.coalesce(sums.greatest(old[name], new[name]), old[name])
    for name in ("idle_stop_at", "idle_dry_run_at", "price"):
        values[name] = func.coalesce(old[name], new[name])
    if is_mysql:
        return insert.on_duplicate_key_update(values)
    return insert.on_conflict_do_update(index_elements=[old.claim_id], set_=values)


def _to_row(record: Record) -> dict[str, Any]:
    holding = record.holding
    row = {
        "claim_id": record.claim_id,
        "user_name": record.user,
        "user_id": record.user_id,
        "server_name": record.server,
        "group_names": json.dumps(sorted(record.groups)),
        "model": holding.model,
        "mode": holding.mode,
        "mig_profile": holding.mig_profile,
        "count": holding.count,
        "cards": holding.cards,
        "started_at": record.started_at,
        "ended_at": record.ended_at,
        "is_open": record.is_open,
        "known_seconds": record.known_seconds,
        "busy_seconds": record.busy_seconds if record.known_seconds else None,
        "idle_stop_at": record.idle_stop_at,
        "idle_dry_run_at": record.idle_dry_run_at,
        "account": record.account,
        "price": record.price,
    }
    # PostgreSQL rejects a NUL character. One in a server's name would otherwise block everyone's records.
    return {key: value.replace("\0", "") if isinstance(value, str) else value for key, value in row.items()}


def _from_row(row: Any) -> Record:
    return Record(
        claim_id=row["claim_id"],
        user=row["user_name"],
        server=row["server_name"],
        groups=tuple(json.loads(row["group_names"])),
        holding=Holding(row["model"], row["mode"], row["mig_profile"], row["count"], row["cards"]),
        started_at=row["started_at"],
        ended_at=row["ended_at"],
        is_open=row["is_open"],
        known_seconds=row["known_seconds"],
        busy_seconds=row["busy_seconds"] or 0,
        idle_stop_at=row["idle_stop_at"],
        idle_dry_run_at=row["idle_dry_run_at"],
        user_id=row["user_id"],
        account=row["account"],
        price=row["price"],
    )
