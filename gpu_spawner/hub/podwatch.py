"""Follows one GPU pod until it runs: tells the user why it is pending, and knows when to give up."""

import time
from collections.abc import Iterable, Mapping
from typing import Any

from gpu_spawner.core.pending import Explanation, explain, explain_status, hopeless
from gpu_spawner.core.verdicts import Refusal
from gpu_spawner.core.wording import duration
from gpu_spawner.hub.attempt import Attempt

Object = Mapping[str, Any]


class PodWatch:
    def __init__(self, attempt: Attempt, hubs_timeout: float, cancel_url: str) -> None:
        self._attempt, self._cancel_url = attempt, cancel_url
        self._began = time.monotonic()
        # A timeout of the hub's own would count toward `consecutive_failure_limit`, and say nothing.
        self._deadline = self._last_moment = self._began + hubs_timeout - min(2, hubs_timeout / 4)
        self._seen: list[Explanation] = []
        self._passed_on: set[object] = set()
        self._latest: Explanation | None = None
        self._progress = 0.0
        self.has_seen_pod = self.is_placed = False

    def look(self, pod: Object | None, events: Iterable[Object]) -> Refusal | None:
        """`events` may have other pods' too."""
        if not pod or pod["metadata"].get("deletionTimestamp"):
            gone = "Your server's pod was removed before it started: try again."
            return Refusal("pod_failed", gone) if self.has_seen_pod else None
        self._set_deadline(bool(pod["spec"].get("nodeName")))
        own = (event for event in events if event["involvedObject"].get("uid") == pod["metadata"]["uid"])
        for event in sorted(
            own, key=lambda event: event.get("lastTimestamp") or event.get("eventTime") or ""
        ):
            self._hear(event)
        for explanation in explain_status(pod.get("status") or {}):
            self._tell(explanation)
        assert self._attempt.placed_by
        if end := hopeless(self._seen, self.is_placed, self._attempt.placed_by):
            return Refusal("pod_failed", end.text)
        # KubeSpawner may take seconds to notice that a pod it has long waited for is running.
        is_ready = all(each["ready"] for each in pod["status"].get("containerStatuses") or [{"ready": False}])
        return self.timed_out() if time.monotonic() >= self._deadline and not is_ready else None

    @property
    def seconds_to_spare(self) -> float:
        return min(10, max(0.3, self._last_moment - time.monotonic()))

    def timed_out(self) -> Refusal:
        cause = f"Your server did not start within {duration(time.monotonic() - self._began)}."
        return Refusal("timed_out", f"{cause} The last news: {self._latest.text}" if self._latest else cause)

    def _set_deadline(self, is_placed: bool) -> None:
        """A pod that may wait has the site's whole timeout again once it has a node."""
        attempt, now = self._attempt, time.monotonic()
        if (
            attempt.start_timeout
            and attempt.placed_by
            and (not self.has_seen_pod or is_placed > self.is_placed)
        ):
            deadline = now + attempt.start_timeout
            if not is_placed:
                deadline = max(deadline + attempt.placed_by.startup_seconds, attempt.wait_until or 0)
            self._deadline = min(deadline, self._last_moment)
        self.has_seen_pod, self.is_placed = True, is_placed

    def _hear(self, event: Object) -> None:
        reason, message = event.get("reason") or "", event.get("message") or ""
        if (reason, message) not in self._passed_on:
            self._passed_on.add((reason, message))
            self._tell(explain(reason, message) or Explanation(message[:500], ""), raw_event=event)

    def _tell(self, explanation: Explanation, **more: object) -> None:
        if explanation in self._seen or not explanation.sentence:
            return
        self._seen.append(explanation)
        # The scheduler goes on finding no node while one is on its way.
        is_coming = any(each.outlook == "machine_promised" for each in self._seen)
        if explanation.is_schedulers and (is_coming or self.is_placed or self._awaits_machine):
            self._latest = self._latest or explanation
            return
        self._latest = explanation
        self._progress += (90 - self._progress) / 4
        cancel_url = "" if self.is_placed else self._cancel_url
        self._attempt.tell(
            explanation.sentence, explanation.raw, cancel_url, progress=int(self._progress), **more
        )

    @property
    def _awaits_machine(self) -> bool:
        return bool(self._attempt.placed_by and self._attempt.placed_by.starts_machine)
