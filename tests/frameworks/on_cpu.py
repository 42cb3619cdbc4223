"""Takes the worker's steps with a real framework, giving it the CPU for a GPU. Prints how each case ended."""

import json
import sys

from gpu_spawner.checks.adapters import ADAPTERS
from gpu_spawner.checks.worker import steps

name = sys.argv[1]


def devices(api):
    """One that computes, and one where nothing does."""
    if name == "pytorch":
        return api.device("cpu"), api.device("meta")
    if name == "tensorflow":
        return "/device:CPU:0", "/device:GPU:0"
    # The second, so that results are not there merely by default.
    return api.devices()[1], api.devices()[0]


class OnCpu(ADAPTERS[name]):
    def gpus(self):
        return [("CPU", devices(self.api)[0])]


class WrongConvolution(OnCpu):
    def convolve(self, signal, filters):
        return super().convolve(signal, filters) + 1


class FallsBack(OnCpu):
    def gpus(self):
        return [("Missing", devices(self.api)[1])]

    def using(self, device):
        # TensorFlow needs no help: asked for a GPU that is not there, it uses the CPU.
        return super().using(device if name == "tensorflow" else devices(self.api)[0])


endings = {}
for case in (OnCpu, WrongConvolution, FallsBack):
    endings[case.__name__] = {key: value for step in steps(case) for key, value in step.items()}
print(json.dumps(endings))
