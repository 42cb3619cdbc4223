"""GPU-hours, summed by the database: a loop over a year of records in Python would hold the hub's GIL."""

import json
from collections.abc import Collection
from operator import add
from typing import Any

from sqlalchemy import ColumnElement, Connection, Double, Integer, case, cast, func, select

from gpu_spawner.core.hours import Row, Span, make_rows
from gpu_spawner.core.records import HOUR
from gpu_spawner.store.schema import records

Number = ColumnElement[Any]
_c = records.c
_WHO = {"user": [_c.user_name], "group": [_c.group_names], "model": []}


def greatest(one: Any, other: Any) -> Number:
    return case((one > other, one), else_=other)


def least(one: Any, other: Any) -> Number:
    return case((one < other, one), else_=other)


def _rates() -> list[Number]:
    """GPU-hours a second: held, used and known. A record's use is taken as even over its length."""
    held = _c.cards / float(HOUR)
    # SQLAlchemy casts a divisor of unknown type to NUMERIC, which makes PostgreSQL several times slower.
    length = func.nullif(greatest(_c.ended_at - _c.started_at, _c.known_seconds), 0.0, type_=Double)
    return [held, held * _c.busy_seconds / length, held * _c.known_seconds / length]


def _total(value: Number) -> Number:
    return func.coalesce(func.sum(value), 0.0)


def usage(
    connection: Connection, by: str, since: float, until: float, users: Collection[str] | None
) -> list[Row]:
    seconds = least(_c.ended_at, until) - greatest(_c.started_at, since)
    keys = [*_WHO[by], _c.model, _c.mode]
    idle = [
        func.count(case(((at >= since) & (at < until), 1))) for at in (_c.idle_stop_at, _c.idle_dry_run_at)
    ]
    query = select(*keys, *(_total(rate * seconds) for rate in _rates()), func.count(), *idle)
    # With the user first, SQLite would read the whole table in the order of that index, whatever the period.
    query = query.where(_c.ended_at > since, _c.started_at < until).group_by(_c.model, *_WHO[by], _c.mode)
    if users is not None:
        query = query.where(_c.user_name.in_(users))
    totals: dict[tuple[str | None, ...], Any] = {}
    for row in connection.execute(query):
        key, figures = row[: len(keys)], row[len(keys) :]
        if by != "group":
            totals[tuple(key)] = figures
            continue
        for group in json.loads(key[0]) or [None]:
            each = (group, *key[1:])
            totals[each] = list(map(add, totals[each], figures)) if each in totals else figures
    return make_rows(by, totals)


def ended_hours(connection: Connection, since: float) -> dict[str, float]:
    """By user, of the records that are no longer open."""
    hours = _c.cards * (_c.ended_at - greatest(_c.started_at, since)) / float(HOUR)
    # As `IS NOT`, so that SQLite goes by the index on the time, and not by the one that nearly all match.
    query = select(_c.user_name, hours).where(_c.ended_at > since, _c.is_open.is_not(True))
    totals: dict[str, float] = {}
    for user, held in connection.execute(query):
        totals[user] = totals.get(user, 0) + held
    return totals


def over_time(connection: Connection, since: float, until: float, buckets: int) -> list[Span]:
    """Records that begin in the same span and end in the same span are summed as one."""
    width = (until - since) / buckets
    start, end = greatest(_c.started_at, since) - since, least(_c.ended_at, until) - since

    def span_of(offset: Number) -> Number:
        # A cast rounds in PostgreSQL, and on SQLite SQLAlchemy's `floor` is a call into Python.
        is_sqlite = connection.dialect.name == "sqlite"
        return cast(offset / width if is_sqlite else func.floor(offset / width), Integer)

    spans = [span_of(start).label("first_span"), span_of(end).label("last_span")]
    sums = [_total(term) for rate in _rates() for term in (rate, rate * start, rate * end)]
    query = select(*spans, *sums).where(_c.ended_at > since, _c.started_at < until)
    totals = [[0.0] * (buckets + 1) for _ in range(3)]  # the last is for what ends just at `until`
    for first, last, *values in connection.execute(query.group_by("first_span", "last_span")):
        for kind, hours in enumerate(totals):
            rate, by_start, by_end = values[3 * kind : 3 * kind + 3]
            hours[first] += rate * first * width - by_start
            hours[last] += by_end - rate * last * width
            for index in range(first, last):
                hours[index] += rate * width
    return [
        Span(since + index * width, *(max(0.0, round(hours[index], 6)) for hours in totals))
        for index in range(buckets)
    ]
