"""Which local process, and which kernel, each of the driver's process ids is.

In a container, some drivers give the container's ids and others the host's, and a host's id can by chance
be that of an unrelated local process. So an id counts as local only if that process has a GPU open, and
the list as a whole has shown which kind of driver this is.
"""

import os
import re
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gpu_spawner.nvml.sample import Process

_HOST_NAMESPACE = "pid:[4026531836]"  # a constant of the Linux kernel
_DEVICE_FILE = re.compile(r"/dev/nvidia\d+$")
_MOST_ANCESTORS = 64


class _Status(NamedTuple):
    name: str
    pid: int
    """Of the whole process: some drivers name one of its threads."""
    parent: int


class Owners:
    def __init__(self, proc: Path = Path("/proc")) -> None:
        self._proc = proc
        self._on_host = False
        with suppress(OSError):
            self._on_host = str((proc / "self/ns/pid").readlink()) == _HOST_NAMESPACE
        self._ids_are_local: bool | None = None
        """None until the driver's list has shown which kind it gives."""
        self._once_here: set[int] = set()
        self._never_here: set[int] = set()
        self._scanned_for: tuple[set[int], Mapping[int, str]] | None = None
        self._scanned_at = 0.0
        self._owners: dict[int, Process] = {}
        """By the driver's id."""
        self._other_openers: list[Process] = []

    def identify(
        self, processes: Sequence[Process], kernels: Mapping[int, str], rescan_seconds: float = 0
    ) -> list[Process]:
        """Fills in those of `processes` that are local. Returns the others that have a GPU open."""
        listed, now = {process["pid"] for process in processes}, time.monotonic()
        if (listed, kernels) != self._scanned_for or now >= self._scanned_at + rescan_seconds:
            self._scanned_for, self._scanned_at = (listed, kernels), now
            self._scan(listed, kernels)
        for process in processes:
            if owner := self._owners.get(process["pid"]):
                process.update({**owner, "memory_bytes": process["memory_bytes"]})
        return self._other_openers

    def _scan(self, listed: set[int], kernels: Mapping[int, str]) -> None:
        openers = self._find_openers(kernels)
        here = {number: status.pid for number in listed if (status := self._status(number))}
        matches = {number: pid for number, pid in here.items() if pid in openers}
        self._learn(listed, set(here), set(matches.values()), set(openers))
        if not (self._on_host or (self._ids_are_local and not self._never_here)):
            matches = {}
        self._owners = {number: openers[pid] for number, pid in matches.items()}
        self._other_openers = [opener for pid, opener in openers.items() if pid not in matches.values()]

    def _learn(self, listed: set[int], here: set[int], matched: set[int], openers: set[int]) -> None:
        """Which kind of ids the driver gives."""
        # The driver may go on listing a process of ours for a while after it has ended.
        self._once_here = (self._once_here & listed) | here
        before, self._never_here = self._never_here, listed - self._once_here
        if self._never_here & before:  # twice, so not merely a process that lived for a moment
            self._ids_are_local = False
        is_beyond_chance = len(matched) > 1 or (bool(matched) and matched == openers)
        if self._ids_are_local is None and is_beyond_chance and not self._never_here:
            self._ids_are_local = True

    def _find_openers(self, kernels: Mapping[int, str]) -> dict[int, Process]:
        try:
            pids = sorted(int(entry.name) for entry in os.scandir(self._proc) if entry.name.isdigit())
        except OSError:
            return {}
        # NVML itself opens the device: here, and in the server if it has another monitor.
        monitors = (os.getpid(), os.getppid())
        return {
            pid: Process(
                pid=pid, local=True, name=status.name, kernel_id=self._kernel(pid, kernels), memory_bytes=None
            )
            for pid in pids
            if pid not in monitors and self._has_gpu_open(pid) and (status := self._status(pid))
        }

    def _has_gpu_open(self, pid: int) -> bool:
        with suppress(OSError), os.scandir(f"{self._proc}/{pid}/fd") as entries:
            for entry in entries:
                with suppress(OSError):
                    if _DEVICE_FILE.search(os.readlink(entry)):  # noqa: PTH115 (Path is 10 times slower)
                        return True
        return False

    def _kernel(self, pid: int, kernels: Mapping[int, str]) -> str | None:
        for _ in range(_MOST_ANCESTORS):
            if pid in kernels or not (status := self._status(pid)):
                break
            pid = status.parent
        return kernels.get(pid)

    def _status(self, pid: int) -> _Status | None:
        try:
            text = (self._proc / f"{pid}/status").read_text(errors="replace")
            fields = dict(line.split(":", 1) for line in text.split("\n") if ":" in line)
            return _Status(fields["Name"].strip(), int(fields["Tgid"]), int(fields["PPid"]))
        except (OSError, KeyError, ValueError):
            return None
