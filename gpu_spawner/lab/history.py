"""The recent past of the figures that the panel draws."""

import math
from collections import deque

from gpu_spawner.nvml.sample import Sample

_FIGURES = ("utilization_percent", "memory_used_bytes", "temperature_celsius", "power_watts")
_MOST_POINTS = 1000
_UNKNOWN = (None,) * len(_FIGURES)


class History:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._points: deque[tuple[float, dict[str, tuple[object, ...]]]] = deque()

    def add(self, sample: Sample) -> None:
        now, points = sample["time"], self._points
        while points and points[-1][0] > now:  # the clock was set back, and a chart needs rising times
            points.pop()
        if points and self._slot(points[-1][0]) == self._slot(now):
            return
        points.append((now, {gpu["id"]: tuple(map(gpu.get, _FIGURES)) for gpu in sample["gpus"]}))
        while points[0][0] < now - self._seconds:
            points.popleft()

    def as_columns(self) -> dict[str, object]:
        ids = dict.fromkeys(key for _, gpus in self._points for key in gpus)
        rows = {key: [gpus.get(key, _UNKNOWN) for _, gpus in self._points] for key in ids}
        return {
            "time": [time for time, _ in self._points],
            "gpus": {key: dict(zip(_FIGURES, zip(*rows[key], strict=True), strict=True)) for key in ids},
        }

    def _slot(self, time: float) -> int:
        return math.floor(time * _MOST_POINTS / self._seconds)
