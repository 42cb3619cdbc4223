"""Times of day in the hub's messages. They are in UTC, and a page's script turns them into the user's own."""

import time
from datetime import UTC, datetime
from math import ceil

from markupsafe import Markup

_TIME = Markup('<time datetime="{}" data-gpu-time>{}</time>')


def iso(at: float | None) -> str | None:
    return datetime.fromtimestamp(at, UTC).isoformat(timespec="seconds") if at else None


def next_minute(at: float) -> float:
    """By whole seconds, so that a script that has the time from `iso` comes to the same minute."""
    return ceil(int(at) / 60) * 60


def clock(at: float) -> str:
    """Such as `14:30 UTC`, with the date if that is not today's."""
    moment = time.gmtime(at)
    is_today = moment[:3] == time.gmtime()[:3]
    return time.strftime("%H:%M UTC", moment) + (
        "" if is_today else f" on {moment.tm_mday} {time.strftime('%B', moment)}"
    )


def time_tag(at: float) -> Markup:
    return _TIME.format(iso(at), clock(at))
