"""The server's end of the worker process."""

import asyncio
import json
from asyncio.subprocess import PIPE, Process
from contextlib import suppress

from gpu_spawner.nvml.worker import COMMAND, Question

_LONGEST_ANSWER = 2**24


class Child:
    def __init__(self) -> None:
        self._process: Process | None = None
        self._killed = False

    async def ask(self, question: Question) -> bytes:
        """A line of JSON. After an exception or a cancellation, `kill` must be called."""
        if self._process and self._killed:
            # One that is stuck in the driver cannot die, and each new one would get stuck beside it.
            await self._process.wait()
            self._process, self._killed = None, False
        if not self._process:
            self._process = await asyncio.create_subprocess_exec(
                *COMMAND, stdin=PIPE, stdout=PIPE, limit=_LONGEST_ANSWER, start_new_session=True
            )
        assert self._process.stdin
        assert self._process.stdout
        self._process.stdin.write(json.dumps(question).encode() + b"\n")
        return await self._process.stdout.readuntil()

    def kill(self) -> None:
        if self._process:
            self._killed = True
            with suppress(ProcessLookupError):
                self._process.kill()

    async def close(self) -> None:
        self.kill()
        if self._process:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._process.wait(), 2)
