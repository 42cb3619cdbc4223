"""GPUs that NVIDIA's driver for Dynamic Resource Allocation publishes in ResourceSlices.

Each kind of device is given a resource name of our own, such as `gpu.nvidia.com/nvidia-l4`, and added to its
node as a device plugin would add it. So offers, admission, limits and the ledger need not know of DRA.
"""

import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from gpu_spawner.core import hardware
from gpu_spawner.core.discovery import Gpu, Supply, declared_gpu
from gpu_spawner.core.grant import GPU_LABEL
from gpu_spawner.core.nodes import Node
from gpu_spawner.core.quantity import parse_quantity

API = ("resource.k8s.io", "v1")
DRIVER = "gpu.nvidia.com"

DeviceKey = tuple[str, str]
"""Its pool, and its name."""
Holder = Literal["us", "others"]


@dataclass(frozen=True, slots=True)
class Device:
    name: str
    gpu: Gpu
    is_offered: bool
    card: str | None
    """Set where the driver cuts MIG devices on demand: all devices of one card then overlap."""


@dataclass(frozen=True, slots=True)
class Slice:
    pool: str
    generation: int
    node: str
    devices: tuple[Device, ...]


@dataclass(frozen=True, slots=True)
class Allocation:
    """What a ResourceClaim holds."""

    devices: frozenset[DeviceKey]
    is_ours: bool
    """Then its pod is counted, like that of any other grant."""


def has_slices(objects: Iterable[tuple[str, Mapping[str, Any]]]) -> bool:
    return any(kind == "resourceslice" and read_slice(item) for kind, item in objects)


def read_slice(manifest: Mapping[str, Any]) -> Slice | None:
    spec = manifest["spec"]
    if spec["driver"] != DRIVER or not spec.get("nodeName"):
        return None
    devices = tuple(filter(None, map(_read_device, spec.get("devices") or ())))
    pool = spec["pool"]
    return Slice(str(pool["name"]), int(pool.get("generation") or 0), str(spec["nodeName"]), devices)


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
    # JSON's escapes are CEL's too, so whatever the driver says stays a string.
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
    gpu = replace(declared_gpu(product, resource, mig_profile, False, memory_gb), selector=selector)
    card = next((str(each["counterSet"]) for each in device.get("consumesCounters") or ()), None)
    is_tainted = any(
        taint.get("effect") in ("NoSchedule", "NoExecute") for taint in device.get("taints") or ()
    )
    return Device(str(device["name"]), gpu, not is_tainted and not (card and kind == "mig"), card)


def read_allocation(manifest: Mapping[str, Any]) -> Allocation | None:
    results = (((manifest.get("status") or {}).get("allocation") or {}).get("devices") or {}).get("results")
    held = (each for each in results or () if each["driver"] == DRIVER and not each.get("adminAccess"))
    devices = frozenset((each["pool"], each["device"]) for each in held)
    return Allocation(devices, GPU_LABEL in (manifest["metadata"].get("labels") or {})) if devices else None


def publish(nodes: Iterable[Node], slices: Iterable[Slice], allocations: Iterable[Allocation]) -> list[Node]:
    """The nodes, with their devices. What others' claims hold is taken out of `allocatable`."""
    pools: dict[str, list[Slice]] = {}
    for each in slices:
        pools.setdefault(each.pool, []).append(each)
    holders: dict[DeviceKey, Holder] = {
        key: "us" if each.is_ours else "others" for each in allocations for key in each.devices
    }
    by_node: dict[str, list[tuple[Device, Holder | None]]] = {}
    for pool, parts in pools.items():
        newest = max(part.generation for part in parts)
        found = {(part.node, d.name): d for part in parts if part.generation == newest for d in part.devices}
        cut = {device.card for device in found.values() if holders.get((pool, device.name)) == "others"}
        for (node, name), device in found.items():
            holder = "others" if device.card and device.card in cut else holders.get((pool, name))
            by_node.setdefault(node, []).append((device, holder))
    return [_with_devices(node, by_node[node.name]) if node.name in by_node else node for node in nodes]


def _with_devices(node: Node, devices: Sequence[tuple[Device, Holder | None]]) -> Node:
    units = Counter(device.gpu for device, _ in devices if device.is_offered)
    allocatable = dict(node.allocatable)
    if any(supply.gpu.vendor == "NVIDIA" for supply in node.supplies):
        # The same cards twice, and neither side sees what the other hands out. The plugin's count is kept.
        for device in (device for device, holder in devices if device.is_offered and holder):
            name = f"nvidia.com/mig-{device.gpu.mig_profile}"
            name = name if name in allocatable else "nvidia.com/gpu"
            allocatable[name] = allocatable.get(name, 0) - 1
        return replace(node, allocatable=allocatable, also_published=frozenset(gpu.resource for gpu in units))
    # Our pod is subtracted later, so its device stays in, even if that has been tainted since.
    ours_or_free = Counter(
        device.gpu for device, holder in devices if holder == "us" or (device.is_offered and not holder)
    )
    allocatable |= {gpu.resource: ours_or_free[gpu] for gpu in units}
    supplies = node.supplies + tuple(Supply(gpu, count, ()) for gpu, count in units.items())
    trouble = node.ailment or (None if supplies else "has no healthy GPU")
    return replace(
        node,
        allocatable=allocatable,
        supplies=supplies,
        has_gpus=True,
        trouble=trouble,
        may_be_starting=False,
    )
