"""How much of a card one unit of a GPU resource is."""

import re
from collections.abc import Mapping

from gpu_spawner.core.mig import profiles_of
from gpu_spawner.core.quantity import Amounts

_USUAL_SLICES = 7
# Only cards with four compute slices have these, which tells even if the model is unknown.
_FOUR_SLICE_PROFILES = ("1g.6gb", "2g.12gb", "4g.24gb", "2g.48gb", "4g.96gb")
_AMD_PARTITIONS = {"dpx": 2, "tpx": 3, "qpx": 4, "cpx": 8}
_GKE_REPLICAS = "cloud.google.com/gke-max-shared-clients-per-gpu"


def profile_in(resource: str) -> str | None:
    """`1g.5gb` of `nvidia.com/mig-1g.5gb.shared`."""
    return resource.removesuffix(".shared").partition("nvidia.com/mig-")[2] or None


def slice_of_card(model: str, profile: str | None) -> float:
    """By compute, not by memory. A profile that is not understood counts as the whole card."""
    if not profile:
        return 1
    if partitions := _AMD_PARTITIONS.get(profile.partition("_")[0]):
        return 1 / partitions
    # `1c.3g.20gb` is one compute slice of an instance that has three.
    if not (found := re.match(r"(?:(?P<part>[1-9])c\.)?(?P<size>(?P<slices>[1-9])g\.[0-9]+gb)", profile)):
        return 1
    return min(1, int(found["part"] or found["slices"]) / _slices_on(model, found["size"]))


def _slices_on(model: str, profile: str) -> int:
    """A card has as many compute slices as its largest profile."""
    if profile in _FOUR_SLICE_PROFILES:
        return 4
    return max((int(each.partition("g")[0]) for each in profiles_of(model) or ()), default=_USUAL_SLICES)


def replicas_of(resource: str, labels: Mapping[str, str], allocatable: Amounts) -> int:
    """Into how many shares a node divides each card or slice of a shared resource. 1 if nothing tells."""

    def number(key: str) -> int:
        return int(labels[key]) if re.fullmatch(r"[0-9]{1,9}", labels.get(key, "")) else 0

    base = resource.removesuffix(".shared")
    prefix = base if profile_in(resource) or f"{base}.product" in labels else "nvidia.com/gpu"
    if (labelled := max(number(f"{prefix}.replicas"), number(_GKE_REPLICAS))) > 1:
        return labelled
    # HAMi, Intel's plugin and old releases of feature discovery show only more units than devices.
    devices = number("gpu.intel.com/device.count" if base.startswith("gpu.intel.com/") else f"{prefix}.count")
    units = allocatable.get(resource, 0)
    return units // devices if 0 < devices <= units and units % devices == 0 else 1
