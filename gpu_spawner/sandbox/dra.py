"""Builders of what NVIDIA's driver for Dynamic Resource Allocation would publish."""

from gpu_spawner.cluster.dra import API, DRIVER
from gpu_spawner.sandbox.api import Object


def device_classes() -> list[Object]:
    def of(kind: str) -> Object:
        expression = f'device.driver == "{DRIVER}" && device.attributes["{DRIVER}"].type == "{kind}"'
        return of_kind(
            "DeviceClass", f"{kind}.nvidia.com", {"selectors": [{"cel": {"expression": expression}}]}
        )

    return [of("gpu"), of("mig")]


def device(product: str, memory_mib: int, profile: str | None = None) -> Object:
    facts = {"type": "mig", "profile": profile} if profile else {"type": "gpu"}
    return {
        "attributes": {key: {"string": value} for key, value in {**facts, "productName": product}.items()},
        "capacity": {"memory": {"value": f"{memory_mib}Mi"}},
    }


def shared(whole: Object, shares: int | None) -> Object:
    """Makes a device shareable, as the driver's `consumableShares` does. None stands for `unlimited`."""
    memory = {**whole["capacity"]["memory"], "requestPolicy": {"default": "0", "validRange": {"min": "0"}}}
    counted = {"value": str(shares), "requestPolicy": {"default": "1", "validRange": {"min": "1"}}}
    capacity = {"memory": memory, "shares": counted} if shares else {"memory": memory}
    return {**whole, "allowMultipleAllocations": True, "capacity": capacity}


def taint_rule(**selector: str) -> Object:
    spec = {"deviceSelector": selector, "taint": {"key": "example.org/repair", "effect": "NoSchedule"}}
    return {**of_kind("DeviceTaintRule", "repair", spec), "apiVersion": f"{API[0]}/v1alpha3"}


def resource_slice(node: str, *devices: Object, generation: int = 1) -> Object:
    """Builds a ResourceSlice whose devices are named gpu-0, gpu-1 and so on."""
    spec = {
        "driver": DRIVER,
        "nodeName": node,
        "pool": {"name": node, "generation": generation, "resourceSliceCount": 1},
        "devices": [{"name": f"gpu-{index}", **each} for index, each in enumerate(devices)],
    }
    return of_kind("ResourceSlice", f"{node}-{generation}", spec)


def of_kind(kind: str, name: str, spec: Object) -> Object:
    return {"apiVersion": "/".join(API), "kind": kind, "metadata": {"name": name}, "spec": spec}
