"""Offers: the GPUs that a user may have and their pod can reach, by kind, with how many are free."""

from dataclasses import dataclass
from typing import Any

from gpu_spawner.core.config import GpuConfig
from gpu_spawner.core.discovery import Gpu
from gpu_spawner.core.limits import ANYONE, Allowance
from gpu_spawner.core.nodes import SIMULATED_LABEL
from gpu_spawner.core.snapshot import Snapshot
from gpu_spawner.core.spots import Drafts, by_kind, find_spots


@dataclass(frozen=True, slots=True)
class Offer:
    gpu: Gpu
    name: str
    description: str | None
    total: int
    free: int | None
    max_count: int
    """The most that one pod can ever have."""
    max_free: int | None
    """The most that one pod can have now."""
    simulated: bool
    reserved: bool
    """Whether some of it is kept for this user's groups."""
    waiting: int
    startable: int
    """The part of `free` that is on machines which have yet to start."""
    startup_seconds: float | None
    """How long such a machine takes, if a pool can add one."""

    def to_json(self) -> dict[str, Any]:
        keys = [key for key in self.__dataclass_fields__ if key != "gpu"]
        return {**self.gpu.to_json(), **{key: getattr(self, key) for key in keys}}


def find_offers(
    snapshot: Snapshot, drafts: Drafts, config: GpuConfig, allowance: Allowance = ANYONE
) -> list[Offer]:
    if allowance.has_no_gpus:
        return []
    offers = []
    known = snapshot.coverage == "all"
    visible = (spot for spot in find_spots(snapshot, drafts, config, allowance) if spot.is_open)
    for gpu, spots in by_kind(visible).items():
        free = [snapshot.room(spot.node, gpu.resource, spot.draft) for spot in spots]
        planned = [(pool, n) for spot, n in zip(spots, free, strict=True) if (pool := spot.node.planned_by)]
        settings = [config.models[key] for key in reversed(config.model_keys(gpu.model, snapshot.models))]
        offers.append(
            Offer(
                gpu=gpu,
                name=next((entry.label for entry in settings if entry.label), gpu.name),
                description=next((entry.description for entry in settings if entry.description), None),
                total=sum(spot.supply.units for spot in spots),
                free=sum(free) if known else None,
                max_count=_within(allowance.most, max(spot.at_most(spot.supply.units) for spot in spots)),
                max_free=_within(allowance.left, spots[0].at_most(max(free))) if known else None,
                simulated=any(spot.node.labels.get(SIMULATED_LABEL) == "true" for spot in spots),
                reserved=any(spot.is_reserved for spot in spots),
                waiting=sum(any(spot.key in want.spots for spot in spots) for want in snapshot.line),
                startable=sum(n for _, n in planned) if known else 0,
                startup_seconds=max((pool.startup for pool, _ in planned), default=None),
            )
        )
    return offers


def _within(limit: int | None, count: int) -> int:
    return count if limit is None else min(limit, count)
