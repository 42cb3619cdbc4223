"""Sizes a server to its GPUs: `per_gpu` is a floor under the CPU and memory that its profile asks for."""

import sys
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from gpu_spawner.cluster.nodes import Node
from gpu_spawner.cluster.pods import Demand
from gpu_spawner.cluster.snapshot import Snapshot
from gpu_spawner.config.schema import GpuConfig
from gpu_spawner.gpus.cards import replicas_of, slice_of_card
from gpu_spawner.gpus.discovery import Gpu, Supply
from gpu_spawner.k8s.quantity import parse_amounts

MIB = 2**20


class Floor(NamedTuple):
    """The least that a server's own container asks for, in millicores and bytes. 0 is no floor."""

    cpu: int = 0
    memory: int = 0

    @property
    def amounts(self) -> dict[str, int]:
        return {name: amount for name, amount in self._asdict().items() if amount}

    def times(self, count: int) -> "Floor":
        return Floor(self.cpu * count, self.memory * count)

    def under(self, draft: Demand) -> Demand:
        """What the pod asks of a node once its server has at least this much."""
        raised = {
            name: max(draft.requests.get(name, 0), amount + draft.beside.get(name, 0))
            for name, amount in self.amounts.items()
        }
        return replace(draft, requests={**draft.requests, **raised}) if raised else draft

    def most_on(self, node: Node, draft: Demand) -> int:
        """For how many GPUs an empty node has the CPU and memory."""
        fitting = ((node.capacity(k) - draft.beside.get(k, 0)) // n for k, n in self.amounts.items())
        return max(0, min(fitting, default=sys.maxsize))


NO_FLOOR = Floor()


def least(floors: Iterable[Floor]) -> Floor:
    return Floor(*map(min, zip(*floors, strict=True)))


def floors_of(snapshot: Snapshot, config: GpuConfig) -> Mapping[Gpu, Floor]:
    """The floor for one GPU, share or slice of each kind that has one.

    A pod may land on any node of its kind. If those divide their cards differently, the smallest part counts,
    so that no node runs out of CPU before it runs out of GPUs.
    """

    def work_out() -> dict[Gpu, Floor]:
        parts: dict[Gpu, dict[bool, float]] = {}
        for node in snapshot.gpu_nodes:
            for supply in node.supplies:
                part, is_known = part_of_card(node, supply)
                seen = parts.setdefault(supply.gpu, {})
                seen[is_known] = min(part, seen.get(is_known, 1))
        floors = {
            gpu: _part_of(per_card(gpu.model, snapshot.models, config), seen.get(True) or seen[False])
            for gpu, seen in parts.items()
        }
        return {gpu: floor for gpu, floor in floors.items() if any(floor)}

    if not any(settings.per_gpu for settings in config.models.values()):
        return {}
    return snapshot.fleet.cached(("floors", config.models, snapshot.startable_nodes), work_out)


def per_card(model: str, all_models: frozenset[str], config: GpuConfig) -> Floor:
    """Each amount comes from the last entry of `models` that matches the model and sets it."""
    written: dict[str, object] = {}
    for key in config.model_keys(model, all_models):
        if per_gpu := config.models[key].per_gpu:
            written |= per_gpu.model_dump(exclude_none=True)
    return Floor(**parse_amounts(written))


def part_of_card(node: Node, supply: Supply) -> tuple[float, bool]:
    """The fraction of a card that one unit is, and whether that is known.

    If nothing says how many shares a card gives, the node is taken to have one card, which never errs upward.
    """
    gpu = supply.gpu
    whole = slice_of_card(gpu.model, gpu.mig_profile)
    if not gpu.sharing:
        return whole, True
    replicas = supply.replicas or replicas_of(gpu.resource, node.labels, node.allocatable)
    return (whole / replicas, True) if replicas > 1 else (whole / supply.units, False)


def _part_of(card: Floor, part: float) -> Floor:
    """Rounds down, so that all the parts of a card fit where the card would."""
    return Floor(int(round(card.cpu * part, 6)), int(round(card.memory * part / MIB, 6)) * MIB)


def describe_floor(floor: Floor) -> str:
    """Such as `8 CPUs and 60 GB of RAM`. A GB is KubeSpawner's `G`. Empty if there is no floor."""
    cpus, gigabytes = (_rounded_down(each) for each in (floor.cpu / 1000, floor.memory / 2**30))
    parts = (
        floor.cpu and f"{cpus:g} CPU{'' if cpus == 1 else 's'}",
        floor.memory and f"{gigabytes:g} GB of RAM",
    )
    return " and ".join(part for part in parts if part)


def _rounded_down(number: float) -> float:
    scale = 10 if number >= 1 else 1000
    return int(round(number * scale, 6)) / scale
