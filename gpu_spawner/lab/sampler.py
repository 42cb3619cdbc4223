"""One series of samples, for every viewer and for the history."""

import asyncio
import json
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from gpu_spawner.lab.child import Child
from gpu_spawner.lab.history import History
from gpu_spawner.nvml.faults import Fault
from gpu_spawner.nvml.report import Reporter
from gpu_spawner.nvml.sample import Sample, any_readable, encode
from gpu_spawner.nvml.worker import Orders

Viewer = Callable[[bytes], None]

_SLOWEST_RETRY = 8  # periods


class Pace(NamedTuple):
    interval: float
    idle_interval: float
    history_seconds: float
    timeout: float


class Sampler:
    def __init__(self, pace: Pace, kernels: Callable[[], list[tuple[int, str]]], log: logging.Logger) -> None:
        self._pace, self._kernels, self._log = pace, kernels, log
        self.history = History(pace.history_seconds)
        self.on_sample: Callable[[Sample], None] = lambda sample: None
        self.rescan_seconds = 30.0
        """A change in the driver's list of processes, or in the kernels, is looked into at once."""
        self._reporter = Reporter()
        self._viewers: set[Viewer] = set()
        self._sample: Sample | None = None
        self._encoded = b""
        self._published_at = float("-inf")
        self._slowdown = 1
        self._worked = self._is_asked = False
        self._wanted, self._published = asyncio.Event(), asyncio.Event()
        self._child: Child | None = None
        self._task: asyncio.Task[None] | None = None

    def start(self) -> None:
        self._task = self._task or asyncio.create_task(self._run())

    async def stop(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def latest(self, fresh: bool = True) -> bytes:
        """A `Sample` as JSON. However many ask, there is at most one more sample an interval."""
        is_stale = time.monotonic() >= self._published_at + self._pace.interval * self._slowdown
        if not self._sample or (fresh and is_stale and self._sample["reason"] != "hung"):
            self._is_asked = True
            self._hurry()
            await self._published.wait()
        return self._encoded

    def watch(self, viewer: Viewer) -> None:
        self._viewers.add(viewer)
        self._hurry()
        if self._sample:
            viewer(self._encoded)

    def unwatch(self, viewer: Viewer) -> None:
        self._viewers.discard(viewer)

    def _hurry(self) -> None:
        self._wanted.set()
        if self._child:
            self._child.hurry()

    async def _run(self) -> None:
        """A worker lives for as long as it can read a GPU."""
        while True:
            self._child = Child(self._orders, self._receive, self._fail, self._pace.timeout)
            await self._child.run()
            self._slowdown = min(2 * self._slowdown, _SLOWEST_RETRY)
            while (delay := self._retry_delay()) != 0:
                self._wanted.clear()
                with suppress(TimeoutError):
                    async with asyncio.timeout(delay):
                        await self._wanted.wait()

    def _retry_delay(self) -> float | None:
        """Until the next worker. None: until someone asks."""
        assert self._sample
        if self._is_asked:
            return 0
        if not self._viewers and self._sample["state"] == "none" and not self._sample["mismatch"]:
            return None
        return max(0, self._published_at + self._period() * self._slowdown - time.monotonic())

    def _period(self) -> float:
        return self._pace.interval if self._viewers or self._is_asked else self._pace.idle_interval

    def _orders(self) -> Orders:
        return Orders(
            period=self._period(),
            kernels=self._kernels(),
            worked=self._worked,
            rescan_seconds=self.rescan_seconds,
        )

    def _receive(self, encoded: bytes) -> None:
        assert self._child
        sample: Sample = json.loads(encoded)
        if any_readable(sample["gpus"]):
            self._worked, self._slowdown = True, 1
        else:
            self._child.kill()
        self._publish(sample, encoded)

    def _fail(self, fault: Fault) -> None:
        sample = self._reporter.failure(fault, self._worked)
        self._publish(sample, encode(sample))

    def _publish(self, sample: Sample, encoded: bytes) -> None:
        before = self._sample["reason"] if self._sample else None
        if sample["reason"] != before:
            level = logging.WARNING if sample["state"] == "error" else logging.INFO
            self._log.log(level, "%s", sample["message"] or "The GPUs can be read again.")
        self._sample, self._encoded = sample, encoded
        self._published_at, self._is_asked = time.monotonic(), False
        self.history.add(sample)
        self._published.set()
        self._published.clear()
        for viewer in list(self._viewers):
            viewer(encoded)
        try:
            self.on_sample(sample)
        except Exception:  # the panel must outlive a fault in the reports to the hub
            self._log.debug("A sample could not be noted for the hub", exc_info=True)
