"""Keeps each server's latest activity report in memory, by claim id. A restart of the hub clears them."""

import time
from collections.abc import Callable

from gpu_spawner.claims.claim import Transition
from gpu_spawner.config.idle import IdleSettings
from gpu_spawner.idle.rules import Report, Watch, advance, report_seconds

_BURST = 10
_EXTENSION_SECONDS = 1


class Reports:
    def __init__(self, settings: IdleSettings | None) -> None:
        self.configure(settings)
        self._watches: dict[str, Watch] = {}
        self._paid_until: dict[str, float] = {}
        self._extensions_paid_until: dict[str, float] = {}
        self.on_stop: list[Callable[[bool], None]] = []
        """Callbacks for each idle stop. Their argument says whether it was a dry run."""

    def configure(self, settings: IdleSettings | None) -> None:
        self._settings, self.interval = settings, report_seconds(settings)

    def of(self, claim_id: str | None) -> Watch | None:
        """Returns a server's activity, or None if it has not reported lately.

        Times are from `time.monotonic`.
        """
        watch = self._watches.get(claim_id or "")
        return watch if watch and watch.is_fresh(time.monotonic(), self._settings) else None

    def allows_report(self, claim_id: str, interval: float) -> bool:
        """Limits a server to four reports in each interval, apart from a short burst."""
        return _pay(self._paid_until, claim_id, interval / 4)

    def allows_extension(self, claim_id: str) -> bool:
        return _pay(self._extensions_paid_until, claim_id, _EXTENSION_SECONDS)

    def hear(self, claim_id: str, report: Report, may_stop: Callable[[], bool]) -> Watch:
        watch = advance(self._watches.get(claim_id), report, time.monotonic(), self._settings, may_stop)
        self._watches[claim_id] = watch
        return watch

    def note(self, transition: Transition) -> None:
        """Forgets a server once its pod has gone."""
        if transition.after.pod:
            return
        claim_id = transition.after.id
        self._watches.pop(claim_id, None)
        self._paid_until.pop(claim_id, None)
        self._extensions_paid_until.pop(claim_id, None)


def _pay(paid_until: dict[str, float], claim_id: str, cost: float) -> bool:
    now = time.monotonic()
    until = max(now, paid_until.get(claim_id, now)) + cost
    if is_allowed := until <= now + _BURST * cost:
        paid_until[claim_id] = until
    return is_allowed
