"""Which of the machine's processes are this server's, and whether they work."""

import os
import time
from collections.abc import Iterable
from contextlib import suppress

import psutil

from gpu_spawner.nvml import worker

# Of one core. An idle kernel uses less, and feeding a GPU takes more.
_WORKING = 0.05
# CPU time is counted in ticks of 10 ms, so one or two of them prove nothing.
_LEAST_SECONDS = 0.025
_SHELLS = ("bash", "csh", "dash", "fish", "ksh", "sh", "tcsh", "zsh")
_MARK = "JUPYTERHUB_SERVICE_PREFIX"  # inherited by all that a server starts


class Effort:
    """Tells whether any of some processes has been using the CPU."""

    def __init__(self) -> None:
        self._used: dict[int, float] = {}
        self._at = time.monotonic()

    def since_last(self, pids: Iterable[int]) -> bool:
        used, now = {}, time.monotonic()
        for pid in pids:
            with suppress(psutil.Error):
                times = psutil.Process(pid).cpu_times()
                used[pid] = times.user + times.system + times.children_user + times.children_system
        least = max(_LEAST_SECONDS, _WORKING * (now - self._at))
        has_worked = any(seconds - self._used.get(pid, seconds) > least for pid, seconds in used.items())
        self._used, self._at = used, now
        return has_worked


class OwnProcesses:
    """All that the server has started, also those that have left its family, as under tmux or nohup."""

    def __init__(self) -> None:
        self._is_own: dict[int, bool] = {}

    def pids(self) -> list[int]:
        known = self._is_own
        self._is_own = {pid: known[pid] if pid in known else _is_own(pid) for pid in psutil.pids()}
        return [pid for pid, is_own in self._is_own.items() if is_own]


def has_command(shell: int) -> bool:
    """A shell within the shell, as `pixi shell` or a site's wrapper starts, is none."""
    try:
        family = psutil.Process(shell).children(recursive=True)
        parents = {process.ppid() for process in family}
        return any(process.pid not in parents and process.name() not in _SHELLS for process in family)
    except psutil.Error:
        return True  # one has just ended


def _is_own(pid: int) -> bool:
    try:
        process, mark = psutil.Process(pid), os.environ.get(_MARK)
        if pid == os.getpid() or worker.MODULE in process.cmdline():
            return False
        if mark and process.environ().get(_MARK) == mark:
            return True
        return os.getpid() in (parent.pid for parent in process.parents())
    except psutil.Error:
        return False
