"""Offers: the GPUs that a user's pod can reach, by kind, with how many are free."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from gpu_spawner.core import hardware
from gpu_spawner.core.config import GpuConfig
from gpu_spawner.core.discovery import MODES, Gpu, Supply
from gpu_spawner.core.nodes import SIMULATED_LABEL, Node
from gpu_spawner.core.pods import Demand
from gpu_spawner.core.snapshot import Snapshot

Drafts = Callable[[str], Sequence[Demand]]
"""For a model, the site's pod before it has a GPU. Several, if the user has yet to choose a profile."""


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

    def to_json(self) -> dict[str, Any]:
        return {
            **self.gpu.to_json(),
            "name": self.name,
            "description": self.description,
            "total": self.total,
            "free": self.free,
            "max_count": self.max_count,
            "max_free": self.max_free,
            "simulated": self.simulated,
        }


@dataclass(frozen=True, slots=True)
class Spot:
    """One node's supply of one kind of GPU, with the pod that would use it."""

    node: Node
    supply: Supply
    draft: Demand
    hidden: str | None

    @property
    def gpu(self) -> Gpu:
        return self.supply.gpu

    def at_most(self, units: int) -> int:
        """How many of these units one pod may have. Two shares may be one card, and CUDA uses one slice."""
        return units if self.gpu.mode == "exclusive" else min(units, 1)


def why_hidden(node: Node, draft: Demand, config: GpuConfig) -> str | None:
    """Worded to follow "the node"."""
    if node.trouble:
        return node.trouble
    if not draft.selects(node):
        return "is ruled out by the site's node selector or affinity"
    for taint in node.taints:
        if taint.repels and not (
            hardware.is_gpu_taint(taint.key, taint.value, config.resources)
            or any(toleration.tolerates(taint) for toleration in draft.tolerations + config.tolerations)
        ):
            return f"has the taint {taint}, which is not tolerated"
    return None


def find_spots(snapshot: Snapshot, drafts: Drafts, config: GpuConfig) -> Iterator[Spot]:
    by_model = {model: drafts(model) for model in snapshot.models}
    for node in snapshot.gpu_nodes:
        for supply in node.supplies:
            for draft in by_model[supply.gpu.model]:
                spot = Spot(node, supply, draft, why_hidden(node, draft, config))
                if not spot.hidden:
                    break
            yield spot


def by_kind(spots: Iterable[Spot]) -> dict[Gpu, list[Spot]]:
    groups: dict[Gpu, list[Spot]] = {}
    for spot in spots:
        groups.setdefault(spot.gpu, []).append(spot)
    return {gpu: groups[gpu] for gpu in sorted(groups, key=_display_order)}


def _display_order(gpu: Gpu) -> tuple[object, ...]:
    mode = MODES.index(gpu.mode)
    return gpu.model, mode, gpu.memory_gb or 0, gpu.mig_profile or "", gpu.sharing or "", gpu.resource


def find_offers(snapshot: Snapshot, drafts: Drafts, config: GpuConfig) -> list[Offer]:
    offers = []
    known = snapshot.coverage == "all"
    visible = (spot for spot in find_spots(snapshot, drafts, config) if not spot.hidden)
    for gpu, spots in by_kind(visible).items():
        free = [snapshot.room(spot.node, gpu.resource, spot.draft) for spot in spots]
        settings = [config.models[key] for key in reversed(config.model_keys(gpu.model, snapshot.models))]
        offers.append(
            Offer(
                gpu=gpu,
                name=next((entry.label for entry in settings if entry.label), gpu.name),
                description=next((entry.description for entry in settings if entry.description), None),
                total=sum(spot.supply.units for spot in spots),
                free=sum(free) if known else None,
                max_count=max(spot.at_most(spot.supply.units) for spot in spots),
                max_free=spots[0].at_most(max(free)) if known else None,
                simulated=any(spot.node.labels.get(SIMULATED_LABEL) == "true" for spot in spots),
            )
        )
    return offers
