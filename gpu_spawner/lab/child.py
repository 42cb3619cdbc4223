"""The server's end of one worker process: its orders, its samples, and the watch for a hang."""

import asyncio
import json
import os
import time
from asyncio.subprocess import PIPE, Process
from collections.abc import Callable
from contextlib import suppress

from gpu_spawner.nvml.faults import Fault
from gpu_spawner.nvml.worker import COMMAND, Orders, last_sample

# Starting NVML on a machine with many cards can outlast `timeout`, so a worker is not killed at once.
_TIMEOUTS_BEFORE_KILL = 6
_PIPE_BYTES = 2**16
_SECONDS_TO_DIE = 2


class Child:
    def __init__(
        self,
        orders: Callable[[], Orders],
        on_sample: Callable[[bytes], None],
        on_fault: Callable[[Fault], None],
        timeout: float,
    ) -> None:
        self._orders, self._on_sample, self._on_fault, self._timeout = orders, on_sample, on_fault, timeout
        self._loop = asyncio.get_running_loop()
        self._process: Process | None = None
        self._is_killed = False
        self._told: Orders | None = None
        self._heard_at = float("-inf")
        self._unfinished_line = b""
        self._alarm: asyncio.TimerHandle | None = None

    async def run(self) -> None:
        """Until the worker is dead. One that is stuck in the driver cannot die, and goes on being `hung`."""
        try:
            pipe = await self._start()
        except OSError as error:
            self._on_fault(Fault("failed", f"the process that reads it did not start: {error.strerror}"))
            return
        assert self._process
        try:
            # The loop calls a plain reader before any timer. So a server that was itself held up finds
            # the sample that is waiting, and does not blame the driver.
            self._loop.add_reader(pipe, self._read, pipe)
            self._instruct()
            await self._process.wait()
            if not self._is_killed:
                self._on_fault(Fault.of_crash())
        finally:
            self._loop.remove_reader(pipe)
            os.close(pipe)
            if self._alarm:
                self._alarm.cancel()
            self.kill()
            with suppress(TimeoutError):
                async with asyncio.timeout(_SECONDS_TO_DIE):
                    await self._process.wait()

    def hurry(self) -> None:
        """Passes on a shorter period at once. Any other change of orders waits for the next sample."""
        if self._told and not self._is_killed and self._orders()["period"] < self._told["period"]:
            self._instruct()

    def kill(self) -> None:
        self._is_killed = True
        if self._process:
            with suppress(ProcessLookupError):
                self._process.kill()

    async def _start(self) -> int:
        """Returns the pipe that the samples come by."""
        ours, theirs = os.pipe()
        try:
            self._process = await asyncio.create_subprocess_exec(
                *COMMAND, stdin=PIPE, stdout=theirs, start_new_session=True
            )
        except BaseException:
            os.close(ours)
            raise
        finally:
            os.close(theirs)
        return ours

    def _read(self, pipe: int) -> None:
        data = os.read(pipe, _PIPE_BYTES)
        if not data or self._is_killed:
            self._loop.remove_reader(pipe)
            return
        output = self._unfinished_line + data
        self._unfinished_line = output.rpartition(b"\n")[2]
        if sample := last_sample(output):
            self._heard_at = time.monotonic()
            self._on_sample(sample)
            self._instruct()

    def _instruct(self) -> None:
        """Gives the worker its orders if they have changed, and sets the alarm for its next sample."""
        assert self._process and self._process.stdin  # noqa: PT018
        orders = self._orders()
        if orders != self._told and not self._is_killed:
            self._told = orders
            self._process.stdin.write(json.dumps(orders).encode() + b"\n")
        due_in = 0 if self._is_killed else max(0, self._heard_at + orders["period"] - time.monotonic())
        self._set_alarm(due_in + self._timeout, timeouts=1)

    def _set_alarm(self, seconds: float, timeouts: int) -> None:
        if self._alarm:
            self._alarm.cancel()
        self._alarm = self._loop.call_later(seconds, self._ring, timeouts)

    def _ring(self, timeouts: int) -> None:
        self._set_alarm(self._timeout, timeouts + 1)
        if timeouts == _TIMEOUTS_BEFORE_KILL:
            self.kill()
        self._on_fault(Fault("hung"))
