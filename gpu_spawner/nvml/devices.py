"""Finds the GPUs and reads them. Any call here may block for ever, so only the worker imports this."""

import time
from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any

import pynvml

from gpu_spawner.nvml.faults import Fault
from gpu_spawner.nvml.sample import Device, Process, Reading, Throttle, blank_device

_NOT_SUPPORTED, _NOT_FOUND = 3, 6
_NEVER_WORKS = {_NOT_SUPPORTED, 13, 25, 26}  # also: no such function, another struct version, deprecated
_ENDS_READING = {"gpu_lost", "reset_required", "no_driver", "version_mismatch"}
_SELDOM_SECONDS = 5
_GRAPHICS_CLOCK, _MEMORY_CLOCK, _GPU_SENSOR = 0, 2, 0
# 0x1, "idle", is no throttling.
_THROTTLES: dict[Throttle, int] = {
    "application_clocks": 0x2,
    "power_cap": 0x4,
    "hardware_slowdown": 0x8,
    "sync_boost": 0x10,
    "thermal": 0x60,
    "power_brake": 0x80,
    "display_clock": 0x100,
    "other": ~0x1FF,
}
# The bindings' unversioned names call only the newest of each, which older drivers lack.
_COMPUTE_LIST, *_RARE_LISTS = [
    tuple(f"nvmlDeviceGet{kind}RunningProcesses_v{version}" for version in (3, 2))
    for kind in ("Compute", "Graphics", "MPSCompute")
]


class _Handle:
    """Asks one device, and does not ask again for what it will never give."""

    def __init__(self, handle: object) -> None:
        self._handle = handle
        self._never: dict[tuple[object, ...], int] = {}
        self.fault: Fault | None = None
        """The last failure that was not plain lack of support."""

    def ask(self, function: str, *arguments: object) -> Any:
        key = (function, *arguments)
        if key in self._never:
            return None
        try:
            return getattr(pynvml, function)(self._handle, *arguments)
        except AttributeError:  # older bindings
            self._never[key] = 0
        except pynvml.NVMLError as error:
            if error.value in _NEVER_WORKS:
                self._never[key] = error.value
            elif error.value != _NOT_FOUND:
                self.fault = Fault.of_code(error.value, str(error))
                if self.fault.reason in _ENDS_READING:
                    raise self.fault from error
        return None

    def first(self, functions: tuple[str, ...], *arguments: object) -> Any:
        for function in functions:
            if (value := self.ask(function, *arguments)) is not None:
                return value
        return None

    def lacks(self, function: str) -> bool:
        return self._never.get((function,)) == _NOT_SUPPORTED


class _Gpu:
    """A card, or one slice of it."""

    def __init__(self, index: int, card: _Handle, own: _Handle) -> None:
        self._card, self._own = card, own
        uuid = own.ask("nvmlDeviceGetUUID")
        self.known = blank_device(index)
        self.known["id"], self.known["uuid"] = uuid or str(index), uuid
        self.known["name"] = own.ask("nvmlDeviceGetName") or card.ask("nvmlDeviceGetName")
        self.known["mig"] = own is not card
        self._max_clock = card.ask("nvmlDeviceGetMaxClockInfo", _GRAPHICS_CLOCK)
        self._power_limit = self._memory_clock = None
        self._rare_lists = _RARE_LISTS
        self._seldom_due = 0.0

    def read(self) -> Device:
        card, own, device = self._card, self._own, self.known.copy()
        own.fault = None
        self._read_memory(device)
        if not device["mig"] and (rates := card.ask("nvmlDeviceGetUtilizationRates")):
            device["utilization_percent"] = rates.gpu
        if own.fault and device["memory_total_bytes"] is None and device["utilization_percent"] is None:
            raise own.fault
        if (now := time.monotonic()) >= self._seldom_due:  # these hardly ever change
            self._seldom_due, self._rare_lists = now + _SELDOM_SECONDS, _RARE_LISTS
            self._power_limit = card.ask("nvmlDeviceGetEnforcedPowerLimit")
            self._memory_clock = card.ask("nvmlDeviceGetClockInfo", _MEMORY_CLOCK)
        sensors = ("nvmlDeviceGetTemperatureV", "nvmlDeviceGetTemperature")
        device["temperature_celsius"] = card.first(sensors, _GPU_SENSOR)
        device["power_watts"] = _watts(card.ask("nvmlDeviceGetPowerUsage"))
        device["power_limit_watts"] = _watts(self._power_limit)
        device["clock_mhz"] = card.ask("nvmlDeviceGetClockInfo", _GRAPHICS_CLOCK)
        device["memory_clock_mhz"] = self._memory_clock
        device["max_clock_mhz"] = self._max_clock
        reasons = ("nvmlDeviceGetCurrentClocksEventReasons", "nvmlDeviceGetCurrentClocksThrottleReasons")
        if (bits := card.first(reasons)) is not None:
            device["throttle_reasons"] = [name for name, mask in _THROTTLES.items() if bits & mask]
        device["processes"] = self._processes()
        return device

    def _read_memory(self, device: Device) -> None:
        call = "nvmlDeviceGetMemoryInfo"
        memory = self._own.ask(call, pynvml.nvmlMemory_v2) or self._own.ask(call)
        if memory and memory.total:
            # NVIDIA's header is of two minds on whether `used` includes the driver's reserve.
            reserved = getattr(memory, "reserved", 0)
            device["memory_used_bytes"] = max(0, min(memory.used, memory.total - memory.free - reserved))
            device["memory_total_bytes"] = memory.total
        else:
            device["unified_memory"] = not device["mig"] and (bool(memory) or self._own.lacks(call))

    def _processes(self) -> list[Process] | None:
        if (entries := self._own.first(_COMPUTE_LIST)) is None:
            return None
        rare = {functions: found for functions in self._rare_lists if (found := self._own.first(functions))}
        self._rare_lists = list(rare)
        memory: dict[int, int] = {}
        for entry in chain(entries, *rare.values()):
            memory[entry.pid] = max(memory.get(entry.pid, 0), entry.usedGpuMemory or 0)
        return [
            Process(pid=pid, local=False, name=None, kernel_id=None, memory_bytes=amount or None)
            for pid, amount in memory.items()
        ]


class Devices:
    def __init__(self) -> None:
        _call(pynvml.nvmlInit)
        self._driver = _optional(pynvml.nvmlSystemGetDriverVersion)
        cuda = _optional(pynvml.nvmlSystemGetCudaDriverVersion)
        self._cuda = f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else None
        self._cards: dict[int, list[_Gpu]] = {}
        self._last_known: dict[int, list[Device]] = {}
        self._count: int = _call(pynvml.nvmlDeviceGetCount)

    def read(self) -> Reading:
        gpus: list[Device] = []
        faults: list[Fault] = []
        for number in range(self._count):
            try:
                if number not in self._cards:
                    self._cards[number] = _find(number, len(gpus))
                    self._last_known[number] = [gpu.known for gpu in self._cards[number]]
                gpus += [gpu.read() for gpu in self._cards[number]]
            except Fault as fault:
                faults.append(fault)
                self._cards.pop(number, None)  # its handles may be stale, as after MIG is laid out anew
                for known in self._last_known.get(number) or [blank_device(len(gpus))]:
                    gpus.append({**known, "reason": fault.reason})
        if not gpus:
            faults.append(Fault("no_device"))
        return Reading(gpus, faults[0] if faults else None, self._driver, self._cuda)


def _find(number: int, first_index: int) -> list[_Gpu]:
    card = _Handle(_call(partial(pynvml.nvmlDeviceGetHandleByIndex, number)))
    if not (card.ask("nvmlDeviceGetMigMode") or [False])[0]:
        return [_Gpu(first_index, card, card)]
    places = range(card.ask("nvmlDeviceGetMaxMigDeviceCount") or 0)
    slices = [
        handle for place in places if (handle := card.ask("nvmlDeviceGetMigDeviceHandleByIndex", place))
    ]
    return [_Gpu(index, card, _Handle(handle)) for index, handle in enumerate(slices, first_index)]


def _call(function: Callable[[], Any]) -> Any:
    try:
        return function()
    except pynvml.NVMLError as error:
        raise Fault.of_code(error.value, str(error)) from error


def _optional(function: Callable[[], Any]) -> Any:
    try:
        return function()
    except pynvml.NVMLError:
        return None


def _watts(milliwatts: int | None) -> float | None:
    return None if milliwatts is None else round(milliwatts / 1000, 1)
