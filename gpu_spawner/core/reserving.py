"""Which nodes to set aside for a reservation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gpu_spawner.core.config import GpuConfig
from gpu_spawner.core.discovery import Mode
from gpu_spawner.core.limits import Allowance
from gpu_spawner.core.names import select_models
from gpu_spawner.core.nodes import Node
from gpu_spawner.core.pods import Demand
from gpu_spawner.core.policy import RESERVATION_LABEL, Reservation
from gpu_spawner.core.snapshot import Snapshot
from gpu_spawner.core.spots import why_hidden
from gpu_spawner.core.taints import Taint, Toleration

TAINT_ANNOTATION = "gpu-spawner/reservation-taint"
"""So that releasing needs no configuration."""


@dataclass(frozen=True, slots=True)
class Candidate:
    node: Node
    model: str
    gpus: int
    free: int
    is_reserved: bool
    """For this reservation already."""
    obstacle: str | None


def find_candidates(
    reservation: Reservation, model: str, mode: Mode, snapshot: Snapshot, site: Demand, config: GpuConfig
) -> list[Candidate]:
    """Every node that has such GPUs. `config` must have the reservation."""
    models, found = select_models(model, snapshot.models), []
    member = Allowance(reservations=frozenset([reservation.name]))
    for node in sorted(snapshot.running_nodes, key=lambda node: node.name):
        if supplies := [s for s in node.supplies if s.gpu.model in models and s.gpu.mode == mode]:
            owner = node.labels.get(RESERVATION_LABEL, reservation.name)
            obstacle = f"is reserved for {owner}" if owner != reservation.name else None
            found.append(
                Candidate(
                    node,
                    supplies[0].gpu.model,
                    gpus=sum(supply.units for supply in supplies),
                    free=sum(snapshot.room(node, supply.gpu.resource, site) for supply in supplies),
                    is_reserved=any(map(reservation.toleration.tolerates, node.taints)),
                    obstacle=obstacle or why_hidden(node, site, config, member),
                )
            )
    return found


def choose(candidates: Sequence[Candidate], gpus: int) -> list[Candidate] | None:
    """Few nodes, with few GPUs to spare, and free ones if there are enough. None if it cannot be done."""
    usable = [each for each in candidates if not each.obstacle]
    chosen, rest = ([each for each in usable if each.is_reserved is already] for already in (True, False))
    missing = gpus - sum(each.gpus for each in chosen)
    enough_are_free = sum(each.free for each in rest) >= missing

    def gives(each: Candidate) -> int:
        return each.free if enough_are_free else each.gpus

    def cost(each: Candidate) -> tuple[float, ...]:
        busy, size = 1 - each.free / each.gpus, -min(gives(each), missing)
        return (size, busy, each.gpus) if enough_are_free else (busy, size, each.gpus)

    while missing > 0:
        if not rest:
            return None
        best = min(rest, key=cost)
        rest.remove(best)
        chosen.append(best)
        missing -= gives(best)
    return chosen


def taints_of(name: str, node: Mapping[str, Any], config: GpuConfig) -> list[dict[str, Any]]:
    """Those of a Node's taints that belong to the reservation with this name."""
    metadata = node["metadata"]
    known = [each.toleration for each in config.reservations if each.name == name]
    if (metadata.get("labels") or {}).get(RESERVATION_LABEL) == name:
        recorded = (metadata.get("annotations") or {}).get(TAINT_ANNOTATION)
        known += [Toleration.parse(recorded)] if recorded else []
    return [
        taint
        for taint in node["spec"].get("taints") or ()
        if any(
            each.tolerates(Taint(taint["key"], taint.get("value") or "", taint["effect"])) for each in known
        )
    ]


def reserving_patch(reservation: Reservation, node: Mapping[str, Any]) -> dict[str, Any]:
    taint = reservation.toleration.as_taint()
    taints = node["spec"].get("taints") or []
    if not any((each["key"], each.get("value") or "") == (taint.key, taint.value) for each in taints):
        taints = [*taints, {"key": taint.key, "value": taint.value, "effect": taint.effect}]
    return _patch(reservation.name, str(taint), taints)


def releasing_patch(name: str, config: GpuConfig, node: Mapping[str, Any]) -> dict[str, Any]:
    ours = taints_of(name, node, config)
    return _patch(None, None, [taint for taint in node["spec"].get("taints") or () if taint not in ours])


def _patch(name: str | None, taint: str | None, taints: list[dict[str, Any]]) -> dict[str, Any]:
    metadata = {"labels": {RESERVATION_LABEL: name}, "annotations": {TAINT_ANNOTATION: taint}}
    return {"metadata": metadata, "spec": {"taints": taints}}
