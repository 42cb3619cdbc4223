"""The periods of limits and reports: the calendar's, and those that `since` and `until` name."""

import re
import time
from datetime import UTC, datetime

from gpu_spawner.k8s.documents import InputError
from gpu_spawner.usage.rules import DAY, HOUR, WEEK, week_start

_SECONDS = {"w": WEEK, "d": DAY, "h": HOUR, "m": 60, "s": 1}


def next_week(now: float) -> float:
    return week_start(now) + WEEK


def month_start(now: float) -> float:
    return datetime.fromtimestamp(now // DAY * DAY, UTC).replace(day=1).timestamp()


def next_month(now: float) -> float:
    return month_start(month_start(now) + 31 * DAY)


def read_period(since: str | None, until: str | None, now: float) -> tuple[float, float]:
    """Returns the start and the end. By default a period starts at the beginning of time and ends now."""
    start, end = _moment("since", since, now, 0), _moment("until", until, now, now)
    if until and until.strip() and start > end:
        raise InputError("since is later than until.")
    return start, max(start, end)


def file_name(by: str, since: float, until: float) -> str:
    """Names a report. A period of whole days is named by its first and its last day."""
    is_in_days = not (since % DAY or until % DAY)
    form = "%Y-%m-%d" if is_in_days else "%Y-%m-%dT%H%MZ"
    start, end = (time.strftime(form, time.gmtime(max(0, each))) for each in (since, until - is_in_days))
    return f"gpu-usage-by-{by.replace(',', '-and-')}-{f'{start}-' if since > 0 else ''}to-{end}.csv"


def _moment(name: str, text: str | None, now: float, default: float) -> float:
    if not (text := (text or "").strip()):
        return default
    # A capital `M` is refused, because whoever writes it means months and would get minutes.
    if ago := re.fullmatch(r"([0-9]{1,6}) *([wdhmsWDHS])", text):
        return now - int(ago[1]) * _SECONDS[ago[2].lower()]
    try:
        # In a URL that was typed by hand, the plus sign of a time zone arrives as a space.
        moment = datetime.fromisoformat(re.sub(r"(:[0-9.]+) ([0-9:]+)$", r"\1+\2", text[:60].upper()))
        return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
    except (ValueError, OverflowError):
        raise InputError(
            f"{name} must be a date (2026-03-01), a time (2026-03-01T09:00Z) or how long ago (7d)."
        ) from None
