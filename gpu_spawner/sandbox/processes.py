"""Runs the sandbox's processes in a scratch folder, and removes both when the sandbox ends."""

import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gpu_spawner.sandbox import SandboxError

LOOPBACK = "127.0.0.1"
_START_SECONDS = 120
_port_locks: list[socket.socket] = []


def is_free(port: int) -> bool:
    with socket.socket() as probe, suppress(OSError):
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        probe.bind((LOOPBACK, port))
        return True
    return False


def free_port() -> int:
    """Picks a port below the ephemeral range, where an outgoing connection cannot take it first.

    Its server may take seconds to start. A socket with an abstract name keeps other sandboxes off it.
    """
    lock = socket.socket(socket.AF_UNIX)
    while True:
        if is_free(port := random.SystemRandom().randrange(20000, 32000)):
            with suppress(OSError):
                lock.bind(f"\0gpu-spawner-port-{port}")
                _port_locks.append(lock)
                return port


@dataclass(frozen=True)
class Process:
    name: str
    popen: subprocess.Popen[bytes]
    log: Path

    def signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.popen.pid, number)

    def failure(self, what: str) -> SandboxError:
        tail = "\n".join(self.log.read_text(errors="replace").splitlines()[-20:])
        return SandboxError(f"{self.name} {what}. Its log ends:\n{tail}")

    def wait_until(self, is_ready: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while True:
            if self.popen.poll() is not None:
                raise self.failure(f"exited with status {self.popen.returncode}")
            with suppress(OSError):
                if is_ready():
                    return
            if time.monotonic() > deadline:
                raise self.failure(f"was not ready after {_START_SECONDS} seconds")
            time.sleep(0.1)


class Processes:
    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="gpu-spawner-"))
        (self.folder / "logs").mkdir()
        self._running: list[Process] = []
        self._watchdog = subprocess.Popen(
            [sys.executable, "-I", Path(__file__).with_name("watchdog.py"), self.folder],
            stdin=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )

    def start(
        self,
        name: str,
        command: Sequence[object],
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
    ) -> Process:
        with self.log_of(name).open("ab") as output:
            popen = subprocess.Popen(
                list(map(str, command)),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                env=env,
                cwd=cwd or self.folder,
                start_new_session=True,
            )
        return self.adopt(name, popen)

    def log_of(self, name: str) -> Path:
        return self.folder / "logs" / f"{name}.log"

    def adopt(self, name: str, popen: subprocess.Popen[bytes]) -> Process:
        """The process must lead a process group of its own."""
        self._tell_watchdog(popen.pid)
        self._running.append(process := Process(name, popen, self.log_of(name)))
        return process

    def stop(self, process: Process, grace_seconds: float = 0) -> None:
        if process not in self._running:
            return
        if grace_seconds:
            process.signal(signal.SIGTERM)
            with suppress(subprocess.TimeoutExpired):
                process.popen.wait(grace_seconds)
        process.signal(signal.SIGKILL)
        process.popen.wait()
        self._running.remove(process)
        self._tell_watchdog(-process.popen.pid)

    def close(self) -> None:
        for process in self._running[::-1]:
            self.stop(process)
        self._watchdog.communicate()

    def _tell_watchdog(self, pid: int) -> None:
        assert self._watchdog.stdin
        self._watchdog.stdin.write(f"{pid}\n".encode())
