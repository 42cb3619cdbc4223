"""Reads the objects of Dynamic Resource Allocation (DRA) that describe the GPUs of NVIDIA's driver."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any, NamedTuple

from gpu_spawner.cluster.annotations import GPU_LABEL
from gpu_spawner.gpus import hardware
from gpu_spawner.gpus.discovery import Gpu, declared_gpu
from gpu_spawner.k8s.quantity import parse_quantity

API = ("resource.k8s.io", "v1")
TAINT_RULE_VERSIONS = ("v1", "v1beta2", "v1alpha3")
"""DeviceTaintRule is `v1` from Kubernetes 1.37, `v1beta2` in 1.36, and `v1alpha3` before that."""
DRIVER = "gpu.nvidia.com"

DeviceKey = tuple[str, str]
"""A device's pool and name."""


class Capacity(NamedTuple):
    name: str
    value: Decimal
    default: Decimal
    """The amount that a claim takes if it names none. gpu-spawner's claims never name one."""


@dataclass(frozen=True, slots=True)
class Hold:
    device: DeviceKey
    consumed: tuple[tuple[str, Decimal], ...] | None = None
    """The amount taken of each capacity, or None if the claim has the whole device."""


@dataclass(frozen=True, slots=True)
class Device:
    name: str
    gpu: Gpu
    is_offered: bool
    card: str | None
    """Identifies the card if the driver creates MIG devices on demand. Devices of the same card overlap."""
    capacities: tuple[Capacity, ...] = ()

    def room(self, holds: Iterable[Hold] = ()) -> int | None:
        """Returns how many of gpu-spawner's claims fit beside these holds, or None if there is no limit."""
        taken: dict[str, Decimal] = {}
        for hold in holds:
            if hold.consumed is None or not self.gpu.sharing:
                return 0
            taken |= {name: taken.get(name, 0) + amount for name, amount in hold.consumed}
        if not self.gpu.sharing:
            return 1
        left = (
            (each.value - taken.get(each.name, 0)) / each.default for each in self.capacities if each.default
        )
        return min((max(0, int(count)) for count in left), default=None)


@dataclass(frozen=True, slots=True)
class Slice:
    pool: str
    generation: int
    pool_size: int
    """The number of slices in the complete pool. The scheduler ignores a pool until all are published."""
    node: str
    devices: tuple[Device, ...]


@dataclass(frozen=True, slots=True)
class Allocation:
    """What a ResourceClaim holds."""

    holds: tuple[Hold, ...]
    is_ours: bool
    """Whether gpu-spawner made the claim. Its devices are then counted through its pod instead."""


@dataclass(frozen=True, slots=True)
class TaintRule:
    """A DeviceTaintRule that keeps new claims off devices. A field that is None matches every device."""

    pool: str | None
    device: str | None
    device_class: str | None

    def selects(self, pool: str, device: Device) -> bool:
        own_class = device.gpu.resource.partition("/")[0]
        return (
            self.pool in (None, pool)
            and self.device in (None, device.name)
            and self.device_class in (None, own_class)
        )


@dataclass(frozen=True, slots=True)
class DeviceClass:
    """A DeviceClass whose devices a pod can also request as an extended resource, like `nvidia.com/gpu`."""

    name: str
    extended_resource: str


def has_slices(objects: Iterable[tuple[str, Mapping[str, Any]]]) -> bool:
    return any(kind == "resourceslice" and read_slice(item) for kind, item in objects)


def read_slice(manifest: Mapping[str, Any]) -> Slice | None:
    spec = manifest["spec"]
    if spec["driver"] != DRIVER or not spec.get("nodeName"):
        return None
    devices = tuple(filter(None, map(_read_device, spec.get("devices") or ())))
    pool = spec["pool"]
    generation, size = (int(pool.get(key) or 0) for key in ("generation", "resourceSliceCount"))
    return Slice(str(pool["name"]), generation, size, str(spec["nodeName"]), devices)


def _read_device(device: Mapping[str, Any]) -> Device | None:
    def named(part: str, name: str) -> Mapping[str, Any]:
        values = device.get(part) or {}
        return values.get(name) or values.get(f"{DRIVER}/{name}") or {}

    kind, product, profile = (
        named("attributes", key).get("string") for key in ("type", "productName", "profile")
    )
    if kind not in ("gpu", "mig") or not product or (kind == "mig" and not profile):
        return None
    facts = {"productName": product, "profile": profile} if kind == "mig" else {"productName": product}
    # CEL has the same escapes as JSON, so quoting with JSON keeps the driver's text inside the string.
    selector = " && ".join(
        f'device.attributes["{DRIVER}"].{key} == {json.dumps(value, ensure_ascii=False)}'
        for key, value in facts.items()
    )
    resource = f"{kind}.nvidia.com/" + "-".join(re.findall(r"[a-z0-9.]+", " ".join(facts.values()).lower()))
    size = named("capacity", "memory").get("value")
    memory_gb = (
        hardware.memory_of_label(str(int(parse_quantity(str(size))) // 2**20))
        if size and kind == "gpu"
        else None
    )
    mig_profile = profile.lower().replace("+", ".") if kind == "mig" and profile else None
    is_shared = bool(device.get("allowMultipleAllocations"))
    gpu = declared_gpu(
        product, f"{resource}.shared" if is_shared else resource, mig_profile, is_shared, memory_gb
    )
    card = next((str(each["counterSet"]) for each in device.get("consumesCounters") or ()), None)
    is_offered = not any(map(_repels, device.get("taints") or ())) and not (card and kind == "mig")
    capacities = tuple(_read_capacity(*item) for item in (device.get("capacity") or {}).items() if is_shared)
    return Device(str(device["name"]), replace(gpu, selector=selector), is_offered, card, capacities)


def _read_capacity(name: str, capacity: Mapping[str, Any]) -> Capacity:
    value = capacity["value"]
    default = (capacity.get("requestPolicy") or {}).get("default", value)
    return Capacity(name.removeprefix(f"{DRIVER}/"), parse_quantity(str(value)), parse_quantity(str(default)))


def _repels(taint: Mapping[str, Any]) -> bool:
    return taint.get("effect") in ("NoSchedule", "NoExecute")


def read_allocation(manifest: Mapping[str, Any]) -> Allocation | None:
    results = (((manifest.get("status") or {}).get("allocation") or {}).get("devices") or {}).get("results")
    held = (each for each in results or () if each["driver"] == DRIVER and not each.get("adminAccess"))
    holds = tuple(map(_read_hold, held))
    return Allocation(holds, GPU_LABEL in (manifest["metadata"].get("labels") or {})) if holds else None


def _read_hold(result: Mapping[str, Any]) -> Hold:
    amounts = (result.get("consumedCapacity") or {}).items()
    consumed = tuple((name.removeprefix(f"{DRIVER}/"), parse_quantity(str(n))) for name, n in amounts)
    device = str(result["pool"]), str(result["device"])
    return Hold(device, consumed if consumed or result.get("shareID") else None)


def read_taint_rule(manifest: Mapping[str, Any]) -> TaintRule | None:
    """Reads a rule, unless it selects by CEL.

    Only Kubernetes 1.34 has those, and the scheduler applies them.
    """
    spec = manifest["spec"]
    selector = spec.get("deviceSelector")
    if selector is None or selector.get("selectors") or selector.get("driver", DRIVER) != DRIVER:
        return None
    rule = TaintRule(*(selector.get(key) for key in ("pool", "device", "deviceClassName")))
    return rule if _repels(spec["taint"]) else None


def read_device_class(manifest: Mapping[str, Any]) -> DeviceClass | None:
    name, resource = (
        str(manifest["metadata"]["name"]),
        (manifest.get("spec") or {}).get("extendedResourceName"),
    )
    return DeviceClass(name, str(resource)) if resource and hardware.is_dra_resource(name) else None
