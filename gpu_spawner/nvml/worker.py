"""The process that calls NVML: for each `Question` on standard input, a line with a `Sample`.

A call into the driver has no time limit and can crash. A process can be killed, and a thread cannot. A new
process also loads the library anew, which is the only way back after a driver update.
"""

import json
import os
import sys
from typing import TYPE_CHECKING, TypedDict

from gpu_spawner.nvml.faults import Fault
from gpu_spawner.nvml.owners import Owners
from gpu_spawner.nvml.report import Reporter
from gpu_spawner.nvml.sample import Sample
from gpu_spawner.nvml.simulation import Simulation

if TYPE_CHECKING:
    from gpu_spawner.nvml.devices import Devices

# -P: a `json.py` in the user's folder must not be imported.
COMMAND = (sys.executable, "-P", "-m", "gpu_spawner.nvml.worker")


class Question(TypedDict):
    kernels: list[tuple[int, str]]
    """Each kernel's process id, and its own id."""
    worked: bool
    """Whether an earlier sample had GPUs."""
    rescan_seconds: float
    """How old the list of processes that have a GPU open may be."""


class _Worker:
    def __init__(self) -> None:
        self._reporter, self._owners = Reporter(), Owners()
        self._simulation = Simulation(self._reporter.grant) if self._reporter.simulated else None
        self._devices: Devices | None = None

    def answer(self, question: Question) -> Sample:
        kernels, worked = dict(question["kernels"]), question["worked"]
        if self._simulation:
            return self._reporter.sample(self._simulation.read(kernels))
        try:
            self._devices = self._devices or _open_devices()
        except Fault as fault:
            return self._reporter.failure(fault, worked)
        reading = self._devices.read()
        processes = [process for gpu in reading.gpus for process in gpu["processes"] or ()]
        return self._reporter.sample(
            reading, self._owners.identify(processes, kernels, question["rescan_seconds"]), worked
        )


def _open_devices() -> "Devices":
    try:
        from gpu_spawner.nvml.devices import Devices
    except ImportError as error:
        raise Fault("no_bindings") from error
    return Devices()


def main() -> None:
    # NVIDIA's stub of the library prints a warning on standard output.
    with os.fdopen(os.dup(sys.stdout.fileno()), "w") as answers, open(os.devnull, "w") as nowhere:  # noqa: PTH123
        os.dup2(nowhere.fileno(), sys.stdout.fileno())
        worker = _Worker()
        for line in sys.stdin:
            answers.write(json.dumps(worker.answer(json.loads(line)), separators=(",", ":")) + "\n")
            answers.flush()


if __name__ == "__main__":
    main()
