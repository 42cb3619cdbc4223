"""Reads what the admin's charts show from the ledger, for a choice of periods. Times are UTC."""

import asyncio
import math
import time
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import NamedTuple

from gpu_spawner.admission.wording import listing
from gpu_spawner.k8s.documents import InputError
from gpu_spawner.store import LedgerError
from gpu_spawner.usage.ledger import Ledger
from gpu_spawner.usage.period import month_start
from gpu_spawner.usage.queries import Store
from gpu_spawner.usage.reports import Hours, Row, Summary, by_account, total_of
from gpu_spawner.usage.rules import DAY, HOUR, WEEK, week_start

PATIENCE_SECONDS = 5
"""The longest that the rest of the page waits for the charts."""
DEFAULT_PERIOD = "30d"
MOST_YEARS = 10
_MOST_TICKS = 8
_MOST_USERS = 10


class Scale(NamedTuple):
    longest_period: float
    bar_seconds: int
    bar_name: str
    tick_format: str = "%d %b"


_SCALES = (
    Scale(2 * DAY, HOUR, "hour", "%H:%M"),
    Scale(WEEK, 6 * HOUR, "6 hours", "%a %H:%M"),
    Scale(62 * DAY, DAY, "day"),
    Scale(60 * WEEK, WEEK, "week"),
    Scale(math.inf, 4 * WEEK, "4 weeks", "%b %Y"),
)


@dataclass(frozen=True)
class Period:
    title: str
    since: float
    until: float

    @property
    def scale(self) -> Scale:
        return next(each for each in _SCALES if self.until - self.since <= each.longest_period)

    @property
    def query(self) -> dict[str, str]:
        """The same period, in the form that the usage route accepts."""
        form = "%Y-%m-%dT%H:%MZ"
        return {"since": _written(form, self.since), "until": _written(form, self.until)}

    @property
    def days(self) -> tuple[str, str]:
        """Its first and its last date."""
        return _written("%Y-%m-%d", self.since), _written("%Y-%m-%d", self.until - 1)

    @property
    def words(self) -> str:
        form = "%a %d %b %Y %H:%M"
        return f"From {_written(form, self.since)} to {_written(form, self.until)} UTC"


def named_periods(now: float) -> dict[str, Period]:
    end, monday, first = (now // 60 + 1) * 60, week_start(now), month_start(now)
    return {
        "24h": Period("24 hours", end - DAY, end),
        "7d": Period("7 days", end - WEEK, end),
        "30d": Period("30 days", end - 30 * DAY, end),
        "13w": Period("3 months", end - 13 * WEEK, end),
        "52w": Period("1 year", end - 52 * WEEK, end),
        "last-week": Period("Last week", monday - WEEK, monday),
        "last-month": Period("Last month", month_start(first - 1), first),
        "this-month": Period("This month", first, end),
    }


def period_of(text: str, now: float) -> Period:
    """Reads the name of a period, or two dates such as `2026-03-01..2026-03-31`, which are both included."""
    named = named_periods(now)
    if text in named:
        return named[text]
    first, dots, last = text.partition("..")
    if not dots:
        raise InputError(f"period must be {listing([*named, 'two dates'], 'or')}.")
    since, until = _midnight(first), _midnight(last) + DAY
    if since >= until:
        raise InputError("The From date is later than the To date.")
    if until - since > MOST_YEARS * 366 * DAY:
        raise InputError(f"The dates may be at most {MOST_YEARS} years apart.")
    return Period("", since, until)


def _midnight(date: str) -> float:
    try:
        moment = datetime.strptime(date, "%Y-%m-%d").replace(tzinfo=UTC)
    except ValueError:
        raise InputError("From and To must both be dates, such as 2026-03-01.") from None
    if not 2000 <= moment.year < 3000:
        raise InputError("From and To must be in the years 2000 to 2999.")
    return moment.timestamp()


@dataclass(frozen=True)
class Bar:
    start: str
    tick: str
    hours: Hours


class Charges(NamedTuple):
    """One account's part of the bill."""

    total: Row
    largest: list[Row]
    """The rows of the users who held the most."""
    others: int
    total_of_others: Row


@dataclass(frozen=True)
class History:
    bars: list[Bar]
    summary: Summary
    bill: list[Charges]
    """It is empty if no server had an account or a price."""

    @property
    def hours(self) -> Hours:
        return sum((bar.hours for bar in self.bars), Hours())

    @property
    def bars_a_tick(self) -> int:
        return math.ceil(len(self.bars) / _MOST_TICKS)

    @property
    def total(self) -> Row:
        return total_of([each.total for each in self.bill])


async def read_history(ledger: Ledger, period: Period) -> History:
    """Reads the charts' data. Raises `LedgerError`."""
    try:
        async with asyncio.timeout(PATIENCE_SECONDS):
            bars, (summary, bill) = await asyncio.gather(
                ledger.read(lambda store: bars_of(store, period)),
                ledger.read(lambda store: _totals(store, period)),
            )
    except TimeoutError:
        raise LedgerError(f"The ledger did not answer within {PATIENCE_SECONDS} seconds.") from None
    return History(bars, summary, bill)


def bars_of(store: Store, period: Period) -> list[Bar]:
    """Bars longer than an hour keep to days and weeks, so the first and the last may be incomplete."""
    since, until, scale = period.since, period.until, period.scale
    width = scale.bar_seconds
    origin = since if width == HOUR else since - (since - week_start(since)) % width
    count = math.ceil((until - origin) / width)
    hours = store.over_time(since, until, count, (origin, origin + count * width))
    starts = (origin + index * width for index in range(count))
    return [
        Bar(_start_of(max(start, since), width), _written(scale.tick_format, start), each)
        for start, each in zip(starts, hours, strict=True)
    ]


def _start_of(start: float, width: float) -> str:
    return _written("%a %d %b %H:%M" if width < DAY or start % DAY else "%a %d %b %Y", start)


def _totals(store: Store, period: Period) -> tuple[Summary, list[Charges]]:
    summary, bill = store.summary(period.since, period.until), []
    for total, users in by_account(summary.bill):
        others = users[_MOST_USERS:]
        bill.append(Charges(total, users[:_MOST_USERS], len(others), total_of(others)))
    return summary, bill


def _written(form: str, moment: float) -> str:
    return time.strftime(form, time.gmtime(moment))
