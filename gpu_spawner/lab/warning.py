"""This server's end time, the warning that it will be stopped, and the pages that listen for both."""

import json
import time
import uuid
from collections.abc import Callable
from typing import NamedTuple

Listener = Callable[[bytes], None]

# While the hub stops a server, it refuses that server's reports or answers them with no warning.
SECONDS_TO_STOP = 60


class _Stop(NamedTuple):
    at: float
    reason: str
    stands_until: float


class End(NamedTuple):
    at: float
    """On the monotonic clock."""
    reason: str | None
    max_duration: float | None


class StopWarning:
    def __init__(self) -> None:
        self.listeners: set[Listener] = set()
        self.is_watched = False
        """Whether the hub takes this server's reports. Then the listeners hear something after each."""
        self.end: End | None = None
        self._server_id = uuid.uuid4().hex
        """By which a page notices that its server has been stopped and started."""
        self._stops: dict[object, _Stop] = {}
        """By who gave each. The pages hear of the earliest."""

    def give(self, giver: object, reason: str, seconds: float) -> None:
        """The page puts `reason`, such as `idle`, into sentences. At 0 seconds the stop has begun."""
        at = time.monotonic() + seconds
        self._stops[giver] = _Stop(at, reason, float("-inf") if seconds else at + SECONDS_TO_STOP)

    def has_begun(self) -> bool:
        return any(time.monotonic() < stop.stands_until for stop in self._stops.values())

    def withdraw(self, giver: object) -> None:
        if giver in self._stops and time.monotonic() >= self._stops[giver].stands_until:
            del self._stops[giver]

    def announce(self) -> None:
        message = self.message()
        for listener in list(self.listeners):
            listener(message)

    def message(self) -> bytes:
        first = min(self._stops.values(), default=None)
        stop = first and {
            "reason": first.reason,
            "seconds": _seconds_until(first.at),
            "has_begun": self.has_begun(),
        }
        end = self.end and {
            "reason": self.end.reason,
            "seconds": _seconds_until(self.end.at),
            "max_duration": self.end.max_duration,
        }
        return json.dumps(
            {"server_id": self._server_id, "is_watched": self.is_watched, "stop": stop, "end": end}
        ).encode()


def _seconds_until(at: float) -> float:
    return round(max(0, at - time.monotonic()), 1)
