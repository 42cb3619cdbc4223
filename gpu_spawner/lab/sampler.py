"""One loop of samples, for every viewer and for the history."""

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
from gpu_spawner.nvml.sample import Sample

Viewer = Callable[[bytes], None]

# Starting NVML on a machine with many cards can outlast `timeout`, so a worker is not killed at once.
_TIMEOUTS_BEFORE_KILL = 6
_SLOWEST_RETRY = 8  # intervals


class Pace(NamedTuple):
    interval: float
    idle_interval: float
    history_seconds: float
    timeout: float


class Sampler:
    def __init__(self, pace: Pace, kernels: Callable[[], list[tuple[int, str]]], log: logging.Logger) -> None:
        self._pace, self._kernels, self._log = pace, kernels, log
        self.history = History(pace.history_seconds)
        self._child, self._reporter = Child(), Reporter()
        self.on_sample: Callable[[Sample], None] = lambda sample: None
        self.rescan_seconds = 10.0
        self._viewers: set[Viewer] = set()
        self._sample: Sample | None = None
        self._encoded = b""
        self._began = self._ended = float("-inf")
        self._slowdown = 1
        self._worked = self._asked = False
        self._changed, self._published = asyncio.Event(), asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    def start(self) -> None:
        self._task = self._task or asyncio.create_task(self._run())

    async def stop(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])
        await self._child.close()

    async def latest(self, fresh: bool = True) -> bytes:
        """A `Sample` as JSON. However many ask, there is at most one more sample an interval."""
        stale = fresh and time.monotonic() >= self._ended + self._pace.interval * self._slowdown
        if not self._sample or (stale and self._sample["reason"] != "hung"):
            self._asked = True
            self._changed.set()
            await self._published.wait()
        return self._encoded

    def watch(self, viewer: Viewer) -> None:
        self._viewers.add(viewer)
        self._changed.set()
        if self._sample:
            viewer(self._encoded)

    def unwatch(self, viewer: Viewer) -> None:
        self._viewers.discard(viewer)

    async def _run(self) -> None:
        while True:
            self._changed.clear()
            delay = self._delay()
            if delay is None or delay > 0:
                with suppress(TimeoutError):
                    async with asyncio.timeout(delay):
                        await self._changed.wait()
                continue
            self._began = time.monotonic()
            await self._take()

    def _delay(self) -> float | None:
        """Until the next sample. None: until someone asks."""
        if self._asked or not self._sample:
            return 0
        if not self._viewers and self._sample["state"] == "none" and not self._sample["mismatch"]:
            return None
        period = self._pace.interval if self._viewers else self._pace.idle_interval
        return self._began + period * self._slowdown - time.monotonic()

    async def _take(self) -> None:
        overdue = asyncio.get_running_loop().call_later(self._pace.timeout, self._fail, Fault("hung"))
        try:
            async with asyncio.timeout(self._pace.timeout * _TIMEOUTS_BEFORE_KILL):
                encoded = await self._child.ask(
                    {
                        "kernels": self._kernels(),
                        "worked": self._worked,
                        "rescan_seconds": self.rescan_seconds,
                    }
                )
            self._publish(json.loads(encoded), encoded)
        except TimeoutError:
            self._fail(Fault("hung"))
        except Exception:
            self._log.debug("The GPU reader failed", exc_info=True)
            self._fail(Fault("failed", "the process that reads it ended unexpectedly"))
        finally:
            overdue.cancel()
        assert self._sample
        if any(not gpu["reason"] for gpu in self._sample["gpus"]):
            self._worked, self._slowdown = True, 1
        else:
            self._child.kill()
            self._slowdown = min(2 * self._slowdown, _SLOWEST_RETRY)

    def _fail(self, fault: Fault) -> None:
        sample = self._reporter.failure(fault, self._worked)
        self._publish(sample, json.dumps(sample).encode())

    def _publish(self, sample: Sample, encoded: bytes) -> None:
        before = self._sample["reason"] if self._sample else None
        if sample["reason"] != before:
            level = logging.WARNING if sample["state"] == "error" else logging.INFO
            self._log.log(level, "%s", sample["message"] or "The GPUs can be read again.")
        self._sample, self._encoded, self._ended, self._asked = sample, encoded, time.monotonic(), False
        self.history.add(sample)
        self._published.set()
        self._published.clear()
        self.on_sample(sample)
        for viewer in list(self._viewers):
            viewer(encoded)
