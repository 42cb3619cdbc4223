"""One sample, for callers that have no event loop."""

import json
import subprocess
from contextlib import suppress

from gpu_spawner.nvml.faults import Fault
from gpu_spawner.nvml.report import Reporter
from gpu_spawner.nvml.sample import Sample
from gpu_spawner.nvml.worker import COMMAND, Question


def read_once(timeout: float = 30) -> Sample:
    """Never raises, and returns within about `timeout` seconds."""
    try:
        worker = subprocess.Popen(COMMAND, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        try:
            answer, _ = worker.communicate(
                json.dumps(Question(kernels=[], worked=False, rescan_seconds=0)), timeout
            )
        finally:
            worker.kill()
            with suppress(subprocess.TimeoutExpired):  # a process that is stuck in the driver cannot die
                worker.communicate(timeout=1)
        sample: Sample = json.loads(answer)
    except subprocess.TimeoutExpired:
        return Reporter().failure(Fault("hung"))
    except (OSError, ValueError):
        return Reporter().failure(Fault("failed", "the process that reads it ended unexpectedly"))
    return sample
