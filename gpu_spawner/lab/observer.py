"""What this server has done since it last told the hub."""

import os
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import psutil

from gpu_spawner.nvml.sample import Sample
from gpu_spawner.nvml.worker import COMMAND

# Of one core. An idle kernel uses less, and feeding a GPU takes more.
_WORKING = 0.05
_ASIDES = ("usage_request", *(f"{verb}_subshell_request" for verb in ("create", "delete", "list")))
_SHELLS = ("bash", "csh", "dash", "fish", "ksh", "sh", "tcsh", "zsh")
_MARK = "JUPYTERHUB_SERVICE_PREFIX"  # inherited by all that a server starts
_STRONGEST_FIRST = ("busy", "unknown", "open", "idle")


class _Effort:
    """Tells whether any of some processes has been using the CPU."""

    def __init__(self) -> None:
        self._used: dict[int, float] = {}
        self._at = time.monotonic()

    def since_last(self, pids: Iterable[int]) -> bool:
        used, now = {}, time.monotonic()
        for pid in pids:
            with suppress(psutil.Error):
                used[pid] = sum(psutil.Process(pid).cpu_times()[:4])
        # CPU time is counted in ticks of 10 ms, so one or two of them prove nothing.
        least = max(0.025, _WORKING * (now - self._at))
        has_worked = any(seconds - self._used.get(pid, seconds) > least for pid, seconds in used.items())
        self._used, self._at = used, now
        return has_worked


class Observer:
    def __init__(self, serverapp: Any) -> None:
        self._serverapp = serverapp
        self._on_gpu, self._anywhere = _Effort(), _Effort()
        self._is_own: dict[int, bool] = {}
        # A kernel says "idle" after each of these, even in the middle of a cell.
        if hasattr(manager := serverapp.kernel_manager, "untracked_message_types"):
            manager.untracked_message_types = [*manager.untracked_message_types, *_ASIDES]
        self._uses: set[str] = set()
        self._last_use = "unknown"
        self._utilizations: list[float] = []
        self._has_run = False

    def see(self, sample: Sample) -> None:
        self._last_use = self._use(sample)
        self._uses.add(self._last_use)
        self._has_run = self._is_running() or self._has_run

    def take_report(self) -> dict[str, object]:
        uses, figures = self._uses or {self._last_use}, self._utilizations
        report: dict[str, object] = {
            "use": min(uses, key=_STRONGEST_FIRST.index),
            "utilization": round(sum(figures) / len(figures), 4) if figures else None,
            "is_running": self._is_running() or self._has_run,
        }
        self._uses, self._utilizations, self._has_run = set(), [], False
        return report

    def put_back(self, report: dict[str, Any]) -> None:
        """The hub did not get it, and must not take the time that it covers for idle."""
        self._uses.add(report["use"])
        self._has_run |= report["is_running"]

    def _use(self, sample: Sample) -> str:
        gpus, grant = sample["gpus"], sample["grant"]
        if sample["state"] != "ok":
            return "unknown"
        figures = [gpu["utilization_percent"] for gpu in gpus if gpu["utilization_percent"] is not None]
        if grant and not grant["shared"] and len(figures) == len(gpus):
            self._utilizations.append(min(1, sum(figures) / len(figures) / 100))
            return "busy" if any(figures) else "idle"
        # The card's load may be a neighbour's, or is not reported. Our own processes' CPU is the only sign.
        processes = [*sample["open_by"], *(process for gpu in gpus for process in gpu["processes"] or ())]
        own = {process["pid"] for process in processes if process["local"]}
        is_at_rest = len(figures) == len(gpus) and not any(figures)
        if self._on_gpu.since_last(own) and not is_at_rest:
            return "busy"
        return "open" if own else "idle"

    def _is_running(self) -> bool:
        manager = self._serverapp.kernel_manager
        kernels = [manager.get_kernel(kernel_id) for kernel_id in manager.list_kernel_ids()]
        terminals = getattr(self._serverapp.web_app.settings.get("terminal_manager"), "terminals", {})
        return (
            self._anywhere.since_last(self._own_processes())
            or any(getattr(kernel, "execution_state", "busy") == "busy" for kernel in kernels)
            or any(_has_command(terminal.ptyproc.pid) for terminal in terminals.values())
        )

    def _own_processes(self) -> list[int]:
        """Also those that have left the server's family, as under tmux or nohup."""
        self._is_own = {
            pid: self._is_own[pid] if pid in self._is_own else _is_own(pid) for pid in psutil.pids()
        }
        return [pid for pid, is_own in self._is_own.items() if is_own]


def _is_own(pid: int) -> bool:
    try:
        process, mark = psutil.Process(pid), os.environ.get(_MARK)
        if pid == os.getpid() or COMMAND[-1] in process.cmdline():
            return False
        if mark and process.environ().get(_MARK) == mark:
            return True
        return os.getpid() in (parent.pid for parent in process.parents())
    except psutil.Error:
        return False


def _has_command(shell: int) -> bool:
    """A shell within the shell, as `pixi shell` or a site's wrapper starts, is none."""
    try:
        family = psutil.Process(shell).children(recursive=True)
        parents = {process.ppid() for process in family}
        return any(process.pid not in parents and process.name() not in _SHELLS for process in family)
    except psutil.Error:
        return True  # one has just ended
