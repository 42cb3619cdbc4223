"""Sums GPU-hours in SQL. A Python loop over a year of records would hold the GIL and stall the hub."""

import json
from collections.abc import Collection, Sequence
from typing import Any

from sqlalchemy import (
    ColumnElement,
    Connection,
    Double,
    Integer,
    Select,
    Text,
    case,
    cast,
    func,
    literal_column,
    null,
    select,
)

from gpu_spawner.store.schema import records
from gpu_spawner.usage.reports import KEYS, Figures, Hours, Row, Summary, make_rows, make_summary, plus
from gpu_spawner.usage.rules import HOUR

Expression = ColumnElement[Any]
_c = records.c
# Appending an empty string hides the column's index from SQLite. If it grouped by the bare column, it would
# read the whole table in the order of that index, however short the period.
_USER = _c.user_name.concat(literal_column("''"))
_COLUMNS: dict[str, Expression] = {
    "user": _USER,
    "group": _c.group_names,
    "account": _c.account,
    "model": _c.model,
    "mode": _c.mode,
    "price": _c.price,
}
_COLUMNS_OF_VERSION_1 = {**_COLUMNS, "account": cast(null(), Text), "price": _c.cards * null()}


def greatest(one: Any, other: Any) -> Expression:
    return case((one > other, one), else_=other)


def least(one: Any, other: Any) -> Expression:
    return case((one < other, one), else_=other)


def _rates() -> list[Expression]:
    """Returns the GPU-hours held, used and measured per second. Use is spread evenly over a record."""
    held = _c.cards / float(HOUR)
    # SQLAlchemy casts a divisor of unknown type to NUMERIC, which makes PostgreSQL several times slower.
    length = func.nullif(greatest(_c.ended_at - _c.started_at, _c.known_seconds), 0.0, type_=Double)
    return [held, held * _c.busy_seconds / length, held * _c.known_seconds / length]


def _total(value: Expression) -> Expression:
    return func.coalesce(func.sum(value), 0.0)


def _figures(keys: list[Expression], price: Expression, since: float, until: float) -> Select[Any]:
    """Selects the keys and then the `FIGURES`. SQLite sorts faster if the first key has the most values."""
    seconds = least(_c.ended_at, until) - greatest(_c.started_at, since)
    hours = [_total(rate * seconds) for rate in _rates()]
    marks = (_c.idle_stop_at, _c.idle_dry_run_at)
    idle = [func.count(case(((at >= since) & (at < until), 1))) for at in marks]
    cost = func.sum(case((price.is_not(None), price * _c.cards / float(HOUR) * seconds)))
    query = select(*keys, *hours, func.count(), *idle, cost)
    return query.where(_c.ended_at > since, _c.started_at < until).group_by(*keys)


def usage(
    connection: Connection,
    by: str,
    since: float,
    until: float,
    users: Collection[str] | None,
    version: str | None,
) -> list[Row]:
    columns = _COLUMNS_OF_VERSION_1 if version == "1" else _COLUMNS
    keys = [columns[name] for name in KEYS[by]]
    query = _figures(keys, columns["price"], since, until)
    if users is not None:
        query = query.where(_c.user_name.in_(users))
    totals = {row[: len(keys)]: row[len(keys) :] for row in connection.execute(query).all()}
    return make_rows(by, _for_each_group(totals) if by == "group" else totals)


def _for_each_group(totals: Figures) -> Figures:
    """Splits totals by group. A record lists all of its user's groups, and counts toward each of them."""
    split: dict[tuple[str | None, ...], Sequence[Any]] = {}
    for (groups, *rest), figures in totals.items():
        for group in json.loads(groups or "[]") or [None]:
            key = (group, *rest)
            split[key] = list(map(plus, split[key], figures)) if key in split else figures
    return split


def summary(connection: Connection, since: float, until: float) -> Summary:
    query = _figures([_USER, _c.model, _c.account], _c.price, since, until)
    return make_summary(connection.execute(query).all())


def over_time(
    connection: Connection, since: float, until: float, spans: int, grid: tuple[float, float]
) -> list[Hours]:
    """Returns the hours in each span. The database sums records that share their first and last span."""
    origin, width = grid[0], (grid[1] - grid[0]) / spans
    start, end = greatest(_c.started_at, since) - origin, least(_c.ended_at, until) - origin

    def span_of(offset: Expression) -> Expression:
        # PostgreSQL needs `floor`, because its cast rounds. SQLite's cast truncates, and SQLAlchemy's `floor`
        # there is a slow call into Python.
        is_sqlite = connection.dialect.name == "sqlite"
        return cast(offset / width if is_sqlite else func.floor(offset / width), Integer)

    keys = [span_of(start).label("first_span"), span_of(end).label("last_span")]
    sums = [_total(term) for rate in _rates() for term in (rate, rate * start, rate * end)]
    query = select(*keys, *sums).where(_c.ended_at > since, _c.started_at < until)
    # The extra span takes the records that end exactly where the grid does.
    totals = [[0.0] * (spans + 1) for _ in _rates()]
    for first, last, *values in connection.execute(query.group_by("first_span", "last_span")).all():
        for kind, hours in enumerate(totals):
            rate, rate_by_start, rate_by_end = values[3 * kind : 3 * kind + 3]
            # Add every span before the last in full, subtract the time before the records started, and add
            # the time that they ran in the last span.
            for index in range(first, last):
                hours[index] += rate * width
            hours[first] -= rate_by_start - rate * first * width
            hours[last] += rate_by_end - rate * last * width
    return [Hours(*(max(0.0, round(hours[index], 6)) for hours in totals)) for index in range(spans)]
