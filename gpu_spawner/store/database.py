"""Reading and writing the ledger. Each call is one transaction, on a connection of its own."""

import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cache, cached_property
from typing import Any

from sqlalchemy import Connection, Engine, func, select, true, update
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import SQLAlchemyError

from gpu_spawner.core.hours import Hours, Row, Summary
from gpu_spawner.core.records import Holding, Record
from gpu_spawner.store import LedgerError, sums
from gpu_spawner.store.location import describe, make_engine
from gpu_spawner.store.schema import ensure_current, records

_IS_OPEN = records.c.is_open == true()  # a comparison, without which SQLite does not use the index


class Store:
    def __init__(self, location: str, is_owner: bool = True) -> None:
        """`location` is a URL or a file. Only the owner creates a ledger, or migrates one."""
        self.name = describe(location)
        self._location, self._is_owner = location, is_owner

    def write(self, current: Collection[Record]) -> None:
        """Closes every open record that is not among these. Writing the same again changes nothing."""
        with self._transaction(is_write=True) as connection:
            connection.execute(update(records).where(_IS_OPEN).values(is_open=False))
            if current:
                connection.execute(_upsert(connection.dialect.name), list(map(_to_row, current)))

    def read(self, only_open: bool = False) -> list[Record]:
        query = select(records).order_by(records.c.started_at)
        if only_open:
            query = query.where(_IS_OPEN)
        with self._transaction() as connection:
            return [_from_row(row) for row in connection.execute(query).mappings()]

    def ended_hours(self, since: float) -> dict[str, float]:
        with self._transaction() as connection:
            return sums.ended_hours(connection, since)

    def usage(self, by: str, since: float, until: float, users: Collection[str] | None = None) -> list[Row]:
        """Everyone's, if `users` is None."""
        with self._transaction() as connection:
            return sums.usage(connection, by, since, until, users) if since < until else []

    def summary(self, since: float, until: float) -> Summary:
        with self._transaction() as connection:
            return sums.summary(connection, since, until)

    def over_time(self, since: float, until: float, spans: int) -> list[Hours]:
        """The hours in each of that many equal spans."""
        with self._transaction() as connection:
            return sums.over_time(connection, since, until, spans)

    @cached_property
    def _engine(self) -> Engine:
        return make_engine(self._location, must_exist=not self._is_owner)

    @contextmanager
    def _transaction(self, is_write: bool = False) -> Iterator[Connection]:
        try:
            with (
                self._engine.connect().execution_options(is_write=is_write) as connection,
                connection.begin(),
            ):
                ensure_current(connection, may_migrate=self._is_owner)
                yield connection
        except (SQLAlchemyError, LedgerError, ImportError, OSError) as error:
            # SQLAlchemy's own message has the statement and its values.
            cause = str(getattr(error, "orig", None) or error).strip().partition("\n")[0]
            raise LedgerError(f"The ledger at {self.name} cannot be used: {cause.rstrip('.')}.") from None


@cache
def _upsert(dialect: str) -> Any:
    """A record only ever grows, so a hub that knows less of it than the database cannot shrink it."""
    insert: Any = sqlite.insert(records)
    if dialect == "postgresql":
        # Only with RETURNING does SQLAlchemy send many rows in one round trip.
        insert = postgresql.insert(records).returning(records.c.claim_id)
    old, new = records.c, insert.excluded
    values = {name: new[name] for name in ("model", "mode", "mig_profile", "cards", "is_open")}
    values["started_at"] = sums.least(old.started_at, new.started_at)
    for name in ("ended_at", "known_seconds", "busy_seconds"):
        values[name] = func.coalesce(sums.greatest(old[name], new[name]), old[name])
    for name in ("idle_stop_at", "idle_dry_run_at"):
        values[name] = func.coalesce(old[name], new[name])
    return insert.on_conflict_do_update(index_elements=[old.claim_id], set_=values)


def _to_row(record: Record) -> dict[str, Any]:
    holding = record.holding
    row = {
        "claim_id": record.claim_id,
        "user_name": record.user,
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
    }
    # PostgreSQL refuses a NUL, and one server's name would then keep everyone's records from being written.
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
    )
