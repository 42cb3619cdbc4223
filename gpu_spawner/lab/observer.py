"""What this server has done since it last told the hub."""

import time
from typing import Any

from gpu_spawner.lab.processes import Effort, OwnProcesses, has_command
from gpu_spawner.nvml.sample import Sample, processes_of

_ASIDES = ("usage_request", *(f"{verb}_subshell_request" for verb in ("create", "delete", "list")))
_STRONGEST_FIRST = ("busy", "unknown", "open", "idle")
# Going through the machine's processes costs more than a sample, so an open panel does not hasten it.
_LOOK_SECONDS = 9


class Observer:
    def __init__(self, serverapp: Any) -> None:
        self._serverapp = serverapp
        self._on_gpu, self._anywhere = Effort(), Effort()
        self._own_processes = OwnProcesses()
        self._looked_at = float("-inf")
        self._kernels_active_at = serverapp.kernel_manager.last_kernel_activity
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
        if time.monotonic() >= self._looked_at + _LOOK_SECONDS:
            self._has_run |= self._is_running()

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
        own = {process["pid"] for process in (*sample["open_by"], *processes_of(gpus)) if process["local"]}
        is_at_rest = len(figures) == len(gpus) and not any(figures)
        if self._on_gpu.since_last(own) and not is_at_rest:
            return "busy"
        return "open" if own else "idle"

    def _is_running(self) -> bool:
        """Or has been, since this was last asked."""
        self._looked_at = time.monotonic()
        terminals = getattr(self._serverapp.web_app.settings.get("terminal_manager"), "terminals", {})
        # Both are asked each time, because each compares with the time before.
        has_run_cells = self._has_run_cells()
        has_used_cpu = self._anywhere.since_last(self._own_processes.pids())
        return (
            has_run_cells
            or has_used_cpu
            or any(has_command(terminal.ptyproc.pid) for terminal in terminals.values())
        )

    def _has_run_cells(self) -> bool:
        manager = self._serverapp.kernel_manager
        before, self._kernels_active_at = self._kernels_active_at, manager.last_kernel_activity
        kernels = map(manager.get_kernel, manager.list_kernel_ids())
        return self._kernels_active_at != before or any(
            getattr(kernel, "execution_state", "busy") == "busy" for kernel in kernels
        )
