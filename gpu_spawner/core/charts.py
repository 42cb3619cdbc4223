"""The figures and the geometry of the admin's charts. Lengths are percentages."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from gpu_spawner.core.hours import Row

_MOST_STEPS = 4


@dataclass(frozen=True, slots=True)
class Hours:
    held: float = 0
    used: float = 0
    known: float = 0
    """The part of `held` for which it is known how much was used."""

    def __add__(self, other: "Hours") -> "Hours":
        return Hours(self.held + other.held, self.used + other.used, self.known + other.known)

    @property
    def parts(self) -> dict[str, float]:
        """What nobody measured is not called unused."""
        return {
            "busy": self.used,
            "idle": max(0, self.known - self.used),
            "unknown_use": max(0, self.held - self.known),
        }


@dataclass(frozen=True, slots=True)
class Segment:
    name: str
    start: float
    length: float


def stack(parts: Mapping[str, float | None], whole: float | None) -> list[Segment]:
    """End to end, without those that are empty or unknown."""
    whole = whole or sum(filter(None, parts.values()))
    segments, start = [], 0.0
    for name, amount in parts.items():
        if amount:
            segments.append(Segment(name, round(100 * start / whole, 3), round(100 * amount / whole, 3)))
            start += amount
    return segments


def axis(highest: float) -> list[float]:
    """Round numbers from 0, of which the last is at least `highest`."""
    highest = max(highest, 0.01)
    power = 10.0 ** math.floor(math.log10(highest / _MOST_STEPS))
    step = next(size * power for size in (1, 2, 5, 10, 20) if size * power * _MOST_STEPS >= highest)
    return [round(step * index, 6) for index in range(math.ceil(highest / step) + 1)]


def hours_by(key: str, rows: Iterable[Row]) -> list[tuple[str, Hours]]:
    """A report's rows, summed by one of their keys. The largest comes first."""
    totals: dict[str, Hours] = {}
    for row in rows:
        hours = Hours(row["gpu_hours"], row["busy_gpu_hours"] or 0, row["known_gpu_hours"])
        totals[row[key]] = totals.get(row[key], Hours()) + hours
    return sorted(totals.items(), key=lambda item: (-item[1].held, item[0]))
