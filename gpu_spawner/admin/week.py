"""A week's timetable for each kind of GPU. It has only so many rows, however large the cluster is."""

from collections.abc import Iterable, Sequence
from math import inf
from typing import NamedTuple

from gpu_spawner.admin.charts import Segment

MOST_NAMED = 6
"""How many servers, and how many waiters, get a row of their own."""
_THINNEST = 0.3


class Use(NamedTuple):
    """Someone's hold on GPUs. A waiter whose turn is not known starts at infinity."""

    user: str
    server: str
    gpus: int
    start: float
    end: float


class Row(NamedTuple):
    """One use, or several from the first of their starts to the last of their ends."""

    first: Use
    size: int
    gpus: int
    start: float
    end: float


def rows_of_servers(uses: Iterable[Use]) -> list[Row]:
    """Those that end first are named. The rest are summed up, and so are those that have no end."""
    order = sorted(uses, key=lambda use: (use.end, use.user, use.server))
    return _rows([use for use in order if use.end < inf], [use for use in order if use.end == inf])


def rows_of_line(uses: Iterable[Use]) -> list[Row]:
    order = sorted(uses, key=lambda use: use.start)
    return _rows([use for use in order if use.start < inf], [use for use in order if use.start == inf])


def _rows(timed: Sequence[Use], others: Sequence[Use]) -> list[Row]:
    groups = [*([use] for use in timed[:MOST_NAMED]), timed[MOST_NAMED:], others]
    return [
        Row(
            each[0],
            len(each),
            sum(u.gpus for u in each),
            min(u.start for u in each),
            max(u.end for u in each),
        )
        for each in groups
        if each
    ]


def bars(name: str, times: Iterable[tuple[float, float]], days: Sequence[float]) -> list[Segment]:
    """`days` has each midnight of the week, and the one after it. Even a short time gets a visible bar."""
    first, last, segments = days[0], days[-1], []
    for start, end in times:
        if start < last and end > first:
            left, right = (100 * (at - first) / (last - first) for at in (max(start, first), min(end, last)))
            segments.append(Segment(name, round(left, 2), round(max(_THINNEST, right - left), 2)))
    return segments
