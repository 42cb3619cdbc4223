"""Chooses the nodes for a reservation, and builds the patches that reserve and release them."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

from gpu_spawner.admission.candidates import why_hidden
from gpu_spawner.admission.limits import Allowance
from gpu_spawner.cluster.nodes import Node
from gpu_spawner.cluster.pods import Demand
from gpu_spawner.cluster.snapshot import Snapshot
from gpu_spawner.config.policy import RESERVATION_LABEL, Reservation
from gpu_spawner.config.schema import GpuConfig
from gpu_spawner.gpus.discovery import Mode
from gpu_spawner.gpus.names import select_models
from gpu_spawner.k8s.documents import InputError
from gpu_spawner.k8s.taints import Taint, Toleration
from gpu_spawner.k8s.tree import Object, get, text_at

TAINT_ANNOTATION = "gpu-spawner/reservation-taint"
"""This annotation records the reservation's taint, so that `--release` needs no configuration."""
_USUAL_KEY = "reserved"
"""The key of a reservation's taint, unless another is configured."""


@dataclass(frozen=True, slots=True)
class Candidate:
    node: Node
    model: str
    gpus: int
    free: int
    is_reserved: bool
    """Whether the node already belongs to this reservation."""
    obstacle: str | None


def find_candidates(
    reservation: Reservation, model: str, mode: Mode, snapshot: Snapshot, site: Demand, config: GpuConfig
) -> list[Candidate]:
    """Returns every node that has GPUs of this model and mode. `config` must contain the reservation."""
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
                    is_reserved=_keeping(reservation, node.taints) is not None,
                    obstacle=obstacle or why_hidden(node, site, config, member),
                )
            )
    return found


def choose(candidates: Sequence[Candidate], gpus: int) -> list[Candidate] | None:
    """Chooses few nodes with few surplus GPUs, preferring free GPUs. Returns None if there are not enough."""
    usable = [each for each in candidates if not each.obstacle]
    chosen = [each for each in usable if each.is_reserved]
    rest = [each for each in usable if not each.is_reserved]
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


def reserved_for(node: Object) -> str:
    """Returns the reservation in the node's label. It is empty for a node that was tainted by hand."""
    return text_at(node, "metadata", "labels", RESERVATION_LABEL)


def reservations_on(node: Object, config: GpuConfig) -> dict[str, list[Taint]]:
    """Returns the reservations that a node belongs to with their taints, including taints set by hand."""
    known = [(each.name, each.toleration) for each in config.tainted_reservations]
    found: dict[str, list[Taint]] = {}
    if labelled := reserved_for(node):
        found[labelled] = []
        with suppress(ValueError):  # The annotation may be missing, or may have been edited.
            known.append(
                (labelled, Toleration.parse(text_at(node, "metadata", "annotations", TAINT_ANNOTATION)))
            )
    for taint in (taint for taint in map(_read_taint, _taints(node)) if taint.repels):
        names = {name for name, toleration in known if toleration.tolerates(taint)}
        if not names and taint.value and taint == Taint(_USUAL_KEY, taint.value):
            names = {taint.value}
        for name in names:
            found.setdefault(name, []).append(taint)
    return found


def reserving_patch(reservation: Reservation, node: Object) -> dict[str, Any]:
    if (owner := reserved_for(node)) not in ("", reservation.name):
        raise InputError(f"{text_at(node, 'metadata', 'name')} has been reserved for {owner} meanwhile")
    taints = _taints(node)
    if not (taint := _keeping(reservation, map(_read_taint, taints))):
        taint = reservation.toleration.as_taint()
        taints = [*taints, asdict(taint)]
    return {"metadata": _marks(reservation.name, str(taint)), "spec": {"taints": taints}}


def releasing_patch(name: str, config: GpuConfig, node: Object) -> dict[str, Any]:
    ours = reservations_on(node, config).get(name, [])
    return {
        "metadata": _marks(None, None) if reserved_for(node) == name else {},
        "spec": {"taints": [taint for taint in _taints(node) if _read_taint(taint) not in ours]},
    }


def _keeping(reservation: Reservation, taints: Iterable[Taint]) -> Taint | None:
    """Returns the taint that keeps non-members of this reservation off the node, if there is one."""
    return next((taint for taint in taints if taint.repels and reservation.toleration.tolerates(taint)), None)


def _taints(node: Object) -> list[Object]:
    return get(node, "spec", "taints") or []


def _read_taint(taint: Object) -> Taint:
    return Taint(text_at(taint, "key"), text_at(taint, "value"), text_at(taint, "effect"))


def _marks(name: str | None, taint: str | None) -> dict[str, Any]:
    return {"labels": {RESERVATION_LABEL: name}, "annotations": {TAINT_ANNOTATION: taint}}
