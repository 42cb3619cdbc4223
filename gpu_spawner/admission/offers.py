"""Offers: the GPUs that a user may have and their pod can reach, by kind, with how many are free."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from gpu_spawner.admission.admit import as_if_well
from gpu_spawner.admission.candidates import Candidate, Drafts, display_order, find_candidates
from gpu_spawner.admission.limits import ANYONE, Allowance
from gpu_spawner.admission.sizing import NO_FLOOR, Floor, floors_of
from gpu_spawner.admission.unusable import out_of_service
from gpu_spawner.cluster.nodes import LEAVING, SIMULATED_LABEL, Node
from gpu_spawner.cluster.room import Room
from gpu_spawner.cluster.snapshot import Snapshot
from gpu_spawner.config.schema import GpuConfig
from gpu_spawner.gpus.discovery import Gpu


@dataclass(frozen=True, slots=True)
class Offer:
    gpu: Gpu
    name: str
    description: str | None
    total: int
    free: int | None
    max_count: int
    """The most GPUs of this kind that one pod can ever have."""
    max_free: int | None
    """The most GPUs of this kind that one pod can have now."""
    simulated: bool
    reserved: bool
    """Whether some of these GPUs are reserved for the user's groups."""
    waiting: int
    startable: int
    """The part of `free` that is on machines which have yet to start."""
    startup_seconds: float | None
    """How long a new machine takes to start, if a pool can add one."""

    floor: Floor = NO_FLOOR
    """The least CPU and memory that a server gets with each of them."""
    out_of_service: str | None = None
    """Why none can be had until their nodes are back, as a sentence. A server may wait in line for them."""

    def to_json(self) -> dict[str, Any]:
        keys = [key for key in self.__dataclass_fields__ if key not in ("gpu", "floor", "out_of_service")]
        per_gpu = {"cpu": self.floor.cpu / 1000 or None, "memory_bytes": self.floor.memory or None}
        facts = {key: getattr(self, key) for key in keys} | {"per_gpu": per_gpu if any(self.floor) else None}
        return self.gpu.to_json() | facts


def offers_to_json(offers: Sequence[Offer]) -> dict[str, Any]:
    """A client may take anything under `offers` to be in service, so the others have a key of their own."""
    return {
        "offers": [offer.to_json() for offer in offers if not offer.out_of_service],
        "out_of_service": [
            {**offer.to_json(), "reason": offer.out_of_service} for offer in offers if offer.out_of_service
        ],
    }


class _Stock:
    """A group of candidates with one kind of GPU and one draft pod, and the totals that can be cached."""

    def __init__(self, candidates: Sequence[Candidate], floor: Floor) -> None:
        first, self.floor = candidates[0], floor
        self.nodes = [candidate.node for candidate in candidates]
        self.gpu, self.draft, self.pool = first.gpu, first.draft, first.node.planned_by
        self.keys = frozenset(candidate.key for candidate in candidates)
        self.capacities = {
            candidate.node.name: max(0, candidate.node.capacity(self.gpu.resource))
            for candidate in candidates
        }
        self.others = {
            name: {node.name: node.capacity(name) for node in self.nodes} for name in self.floor.amounts
        }
        """The nodes' capacities of the other resources that each GPU needs."""
        self.total = sum(candidate.supply.units for candidate in candidates)
        self.largest = first.at_most(max(_most_on_node(candidate, floor) for candidate in candidates))
        self.is_simulated = any(
            candidate.node.labels.get(SIMULATED_LABEL) == "true" for candidate in candidates
        )
        self.is_reserved = any(candidate.is_reserved for candidate in candidates)

    def free_in(self, room: Room) -> tuple[int, int]:
        """How many GPUs are free on all of its nodes, and the most on any one."""
        if self not in room.summaries:
            left = room.on_each(self.capacities, self.gpu.resource, self.draft.priority_class)
            for name, amount in self.floor.amounts.items():
                other = room.on_each(self.others[name], name, self.draft.priority_class)
                beside = self.draft.beside.get(name, 0)
                left = {n: min(left[n], max(0, other.get(n, 0) - beside) // amount) for n in left}
            room.summaries[self] = sum(left.values()), max(left.values(), default=0)
        return room.summaries[self]


def _most_on_node(candidate: Candidate, floor: Floor) -> int:
    return min(candidate.supply.units, floor.most_on(candidate.node, candidate.draft))


def find_offers(
    snapshot: Snapshot,
    drafts: Drafts,
    config: GpuConfig,
    allowance: Allowance = ANYONE,
    with_out_of_service: bool = False,
) -> list[Offer]:
    if allowance.has_no_gpus:
        return []
    candidates = find_candidates(snapshot, drafts, config, allowance)
    kinds = candidates.cached("stocks", lambda: _stocks(candidates, floors_of(snapshot, config)))
    offers = [_offer(stocks, snapshot, config, allowance) for stocks in kinds.values()]
    if with_out_of_service:
        ailing = (each for each in candidates if each.gpu not in kinds and _may_come_back(each.node))
        away = candidates.cached(
            "away", lambda: _stocks(as_if_well(list(ailing), config, allowance), floors_of(snapshot, config))
        )
        for stocks in away.values():
            why = out_of_service([node for stock in stocks for node in stock.nodes])
            offer = _offer(stocks, snapshot, config, allowance)
            offers.append(replace(offer, free=0, max_free=0, out_of_service=why))
    return sorted(offers, key=lambda offer: display_order(offer.gpu))


def _may_come_back(node: Node) -> bool:
    return bool(node.ailment) and node.ailment != LEAVING


def _stocks(candidates: Sequence[Candidate], floors: Mapping[Gpu, Floor]) -> dict[Gpu, list[_Stock]]:
    groups: dict[object, list[Candidate]] = {}
    for each in (candidate for candidate in candidates if candidate.is_open):
        if _most_on_node(each, floors.get(each.gpu, NO_FLOOR)) > 0:
            groups.setdefault((each.gpu, id(each.draft), id(each.node.planned_by)), []).append(each)
    kinds: dict[Gpu, list[_Stock]] = {}
    for group in groups.values():
        kinds.setdefault(gpu := group[0].gpu, []).append(_Stock(group, floors.get(gpu, NO_FLOOR)))
    return kinds


def _offer(stocks: Sequence[_Stock], snapshot: Snapshot, config: GpuConfig, allowance: Allowance) -> Offer:
    gpu, known = stocks[0].gpu, snapshot.coverage == "all"
    free, most_on_a_node = zip(*(stock.free_in(snapshot.left) for stock in stocks), strict=True)
    largest = max(stock.largest for stock in stocks)
    settings = [config.models[key] for key in reversed(config.model_keys(gpu.model, snapshot.models))]
    return Offer(
        gpu=gpu,
        name=next((entry.label for entry in settings if entry.label), gpu.name),
        description=next((entry.description for entry in settings if entry.description), None),
        total=sum(stock.total for stock in stocks),
        free=sum(free) if known else None,
        max_count=_within(allowance.most, largest),
        max_free=_within(allowance.left, min(largest, max(most_on_a_node))) if known else None,
        simulated=any(stock.is_simulated for stock in stocks),
        reserved=any(stock.is_reserved for stock in stocks),
        waiting=sum(
            count
            for want, count in snapshot.line.items()
            if any(not stock.keys.isdisjoint(want.candidates) for stock in stocks)
        ),
        startable=sum(count for stock, count in zip(stocks, free, strict=True) if stock.pool and known),
        startup_seconds=max((stock.pool.startup for stock in stocks if stock.pool), default=None),
        floor=stocks[0].floor,
    )


def _within(limit: int | None, count: int) -> int:
    return count if limit is None else min(limit, count)
