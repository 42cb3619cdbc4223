"""Which of a server's GPUs CUDA_VISIBLE_DEVICES leaves. NVML ignores it, and every framework obeys it."""

import re
from collections.abc import Mapping, Sequence

from gpu_spawner.nvml.sample import Device, Sample

_MASKS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK")


def count_left(gpus: Sequence[Device], mask: str | None) -> int:
    if mask is None:
        return len(gpus)
    left: list[int] = []
    for entry in map(str.strip, mask.split(",")):
        places = _places(gpus, entry)
        # CUDA stops at the first entry that it cannot use, and takes none if one is repeated.
        if len(places) != 1:
            break
        if places[0] in left:
            return 0
        left += places
    return len(left)


def hides_all(gpus: Sequence[Device], environment: Mapping[str, str]) -> str | None:
    """The variable that surely does so. `gpus` is empty where NVML cannot list them."""
    if gpus:
        return None if count_left(gpus, environment.get(_MASKS[0])) else _MASKS[0]
    return next((name for name in _MASKS if environment.get(name) in ("", "-1")), None)


def count_expected(sample: Sample, environment: Mapping[str, str]) -> int:
    """The fewest GPUs that a working framework finds."""
    gpus, grant = sample["gpus"], sample["grant"]
    if gpus:
        # A process may be held to one MIG slice, however many the server has.
        if any(gpu["mig"] for gpu in gpus):
            return 1
        return count_left(gpus, environment.get("CUDA_VISIBLE_DEVICES"))
    if not grant or grant["shared"] or grant["mode"] == "mig" or environment.keys() & _MASKS:
        return 1
    return grant["count"]


def _places(gpus: Sequence[Device], entry: str) -> list[int]:
    if number := re.match(r"\+?([0-9]{1,9})", entry):
        return [int(number[1])] if int(number[1]) < len(gpus) else []
    if not entry.startswith(("GPU-", "MIG-")):
        return []
    places = [place for place, gpu in enumerate(gpus) if (gpu["uuid"] or "").startswith(entry)]
    # A sample cannot rule out a slice that is named by way of its card, or a GPU with no known UUID.
    by_card = entry.startswith(("GPU-", "MIG-GPU-"))
    unknown = [place for place, gpu in enumerate(gpus) if not gpu["uuid"] or (gpu["mig"] and by_card)]
    return places or unknown[:1]
