"""Reads what the admin's charts show from the ledger, for a choice of periods. Times are UTC."""

import asyncio
import time
from dataclasses import dataclass

from gpu_spawner.broker.ledger import BRIEF_SECONDS, Ledger
from gpu_spawner.core.charts import Hours, hours_by
from gpu_spawner.core.records import HOUR, WEEK, week_start
from gpu_spawner.store import LedgerError

# The rest of the page waits this long at most. A report first gives a write `BRIEF_SECONDS`.
PATIENCE_SECONDS = BRIEF_SECONDS + 2


@dataclass(frozen=True)
class Period:
    title: str
    bars: int
    bar_seconds: int
    bar_name: str
    bars_a_tick: int
    tick_format: str = "%d %b"


PERIODS = {
    "24h": Period("24 hours", 24, HOUR, "hour", 3, "%H:%M"),
    "7d": Period("7 days", 28, 6 * HOUR, "6 hours", 4, "%a %H:%M"),
    "30d": Period("30 days", 30, 24 * HOUR, "day", 4),
    "13w": Period("3 months", 13, WEEK, "week", 2),
    "52w": Period("1 year", 52, WEEK, "week", 7),
}
DEFAULT_PERIOD = "30d"


@dataclass(frozen=True)
class Bar:
    start: str
    tick: str
    hours: Hours


@dataclass(frozen=True)
class History:
    period: Period
    since: str
    """As the usage route takes it."""
    bars: list[Bar]
    total: Hours
    by_model: list[tuple[str, Hours]]
    by_user: list[tuple[str, Hours]]
    idle_stops: int
    idle_dry_runs: int


async def read_history(ledger: Ledger, period: Period, now: float) -> History:
    """Bars begin on the hour, at midnight or on Monday, so the last is not over yet. Raises LedgerError."""
    monday = week_start(now)
    until = monday + ((now - monday) // period.bar_seconds + 1) * period.bar_seconds
    since = until - period.bars * period.bar_seconds
    try:
        async with asyncio.timeout(PATIENCE_SECONDS):
            spans, rows = await asyncio.gather(
                ledger.over_time(since, until, period.bars), ledger.usage("user", since, until)
            )
    except TimeoutError:
        raise LedgerError(f"The ledger did not answer within {PATIENCE_SECONDS} seconds.") from None
    bars = [
        Bar(
            _written("%a %d %b %Y" if period.bar_seconds >= 24 * HOUR else "%a %d %b %H:%M", span.start),
            _written(period.tick_format, span.start),
            Hours(span.held, span.used, span.known),
        )
        for span in spans
    ]
    return History(
        period=period,
        since=_written("%Y-%m-%dT%H:%MZ", since),
        bars=bars,
        total=sum((bar.hours for bar in bars), Hours()),
        by_model=hours_by("model", rows),
        by_user=hours_by("user", rows),
        idle_stops=sum(row["idle_stops"] for row in rows),
        idle_dry_runs=sum(row["idle_dry_runs"] for row in rows),
    )


def _written(form: str, moment: float) -> str:
    return time.strftime(form, time.gmtime(moment))
