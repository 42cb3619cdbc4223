"""Tells the scheduler which candidates a pod may use, by node affinity and tolerations.

A pin is a set of label requirements that becomes one term of the pod's required node affinity.
"""

from collections.abc import Container, Iterable, Sequence
from itertools import chain

from gpu_spawner.admission.candidates import Candidate, is_pools_taint
from gpu_spawner.admission.limits import Allowance
from gpu_spawner.cluster.nodes import HOSTNAME_LABEL, Node
from gpu_spawner.cluster.snapshot import CandidateKey, Snapshot
from gpu_spawner.config.policy import RESERVATION_LABEL
from gpu_spawner.config.schema import GpuConfig
from gpu_spawner.gpus import hardware
from gpu_spawner.k8s.selectors import Pin, Requirement
from gpu_spawner.k8s.taints import Taint, Toleration

_CORDON = Taint("node.kubernetes.io/unschedulable")


def pins_for(
    candidates: Sequence[Candidate],
    everywhere: Sequence[Candidate],
    snapshot: Snapshot,
    kept: Container[CandidateKey] = (),
) -> tuple[Pin, ...]:
    """The pins that select these candidates, and rule out those that are `kept` for the line.

    Running nodes come first, as Karpenter tries terms in order.
    """
    pins = _running_pins(
        [candidate for candidate in candidates if not candidate.node.planned_by],
        _unwanted(candidates, everywhere, snapshot, kept),
    )
    planned = sorted({candidate.supply.pin for candidate in candidates if candidate.node.planned_by})
    by_name = {pin: its for pin, its in pins.items() if any(each.key == HOSTNAME_LABEL for each in pin)}
    # Karpenter ignores a pod that has a host name in any of its terms, so names and pools cannot be mixed.
    if planned and _has_room_outside_pools(chain.from_iterable(by_name.values()), snapshot):
        return tuple(pins)
    running = [pin for pin in pins if not (planned and pin in by_name)]
    return (*running, *planned) if all(running) else ()  # a ResourceClaim needs no pin


def off_reservations(
    pins: tuple[Pin, ...], candidates: Sequence[Candidate], config: GpuConfig, allowance: Allowance
) -> tuple[Pin, ...]:
    """The same pins, less the nodes that others have reserved by a `node_selector`."""
    if (ways := list(config.outside_reservations(allowance.reservations))) == [()]:
        return pins

    def is_of_use(way: Pin) -> bool:
        return any(all(each.matches(candidate.node.labels) for each in way) for candidate in candidates)

    useful = list(filter(is_of_use, ways)) or ways
    return tuple((*pin, *way) for pin in pins or ((),) for way in useful)


def _unwanted(
    candidates: Sequence[Candidate],
    everywhere: Sequence[Candidate],
    snapshot: Snapshot,
    kept: Container[CandidateKey],
) -> list[Node]:
    """The nodes that the pod must avoid: they have another GPU, are unwell or are kept for the line."""
    wanted = {(candidate.gpu, candidate.is_by_alias) for candidate in candidates}
    resources = {
        candidate.supply.alias if candidate.is_by_alias else candidate.gpu.resource
        for candidate in candidates
    }
    nodes = [
        candidate.node
        for candidate in everywhere
        for name, is_alias in ((candidate.gpu.resource, False), (candidate.supply.alias, True))
        if name in resources
        and not candidate.node.planned_by
        and (
            (candidate.gpu, is_alias) not in wanted or candidate.key in kept or _tolerates_ailment(candidate)
        )
    ]
    return nodes + [node for node in snapshot.running_nodes if not node.also_published.isdisjoint(resources)]


def _running_pins(candidates: Sequence[Candidate], unwanted: Sequence[Node]) -> dict[Pin, list[Candidate]]:
    """Each pin with its candidates. A pin uses host names if no label tells its nodes from unwanted ones."""
    by_labels: dict[Pin, list[Candidate]] = {}
    for candidate in (candidate for candidate in candidates if not candidate.is_by_alias):
        by_labels.setdefault(candidate.supply.pin, []).append(candidate)
    pins: dict[Pin, list[Candidate]] = {}
    for pin in sorted(by_labels):
        names = _names(node for node in unwanted if all(each.matches(node.labels) for each in pin))
        pins[(*pin, Requirement(HOSTNAME_LABEL, "NotIn", names)) if names else pin] = by_labels[pin]
    if by_alias := [candidate for candidate in candidates if candidate.is_by_alias]:
        avoided = {node.name for node in unwanted}
        by_alias = [candidate for candidate in by_alias if candidate.node.name not in avoided] or by_alias
        names = _names(candidate.node for candidate in by_alias)
        pins[(Requirement(HOSTNAME_LABEL, "In", names),)] = by_alias
    return pins


def _names(nodes: Iterable[Node]) -> tuple[str, ...]:
    return tuple(sorted({node.labels.get(HOSTNAME_LABEL, node.name) for node in nodes}))


def _has_room_outside_pools(candidates: Iterable[Candidate], snapshot: Snapshot) -> bool:
    """Whether one of these candidates has room, and is on a node that no pool's pin would select.

    A draft that asks for no GPU yet counts as having room, because admission has checked that.
    """
    return snapshot.coverage == "all" and any(
        snapshot.room(candidate.node, candidate.gpu.resource, candidate.draft)
        >= candidate.draft.requests.get(candidate.gpu.resource, 0)
        for candidate in candidates
        if not any(pool.has(candidate.node.labels) for pool in snapshot.pools)
    )


def _tolerates_ailment(candidate: Candidate) -> bool:
    """Whether the site's tolerations would let the scheduler use this cordoned or leaving node."""
    if not candidate.node.ailment:
        return False
    taints = [_CORDON, *(taint for taint in candidate.node.taints if taint.is_lifecycle and taint.repels)]
    return any(toleration.tolerates(taint) for toleration in candidate.draft.tolerations for taint in taints)


def tolerations_for(
    resource: str, candidates: Iterable[Candidate], config: GpuConfig, allowance: Allowance
) -> tuple[Toleration, ...]:
    seen: set[Toleration] = set()
    for candidate in candidates:
        for taint in candidate.node.taints:
            if hardware.is_gpu_resource(taint.key, config.resources):
                seen.add(Toleration(taint.key, None, taint.effect))
            elif hardware.is_gpu_taint(taint.key, taint.value, config.resources) or (
                is_pools_taint(taint, candidate.node, config) and not config.reservation_of(taint)
            ):
                seen.add(Toleration.of(taint))
    reserved = (e.toleration for e in config.tainted_reservations if e.name in allowance.reservations)
    usual = hardware.usual_toleration(resource)
    return tuple(dict.fromkeys((usual, *sorted(seen, key=str), *config.tolerations, *reserved)))


def preference_for(candidates: Iterable[Candidate]) -> tuple[Requirement, ...]:
    """Prefer the user's reserved nodes, by the label from `reserve`, since affinity cannot name a taint."""
    values: dict[str, set[str]] = {}
    for node in (candidate.node for candidate in candidates if candidate.is_reserved):
        keys = (RESERVATION_LABEL, HOSTNAME_LABEL)
        if key := next((key for key in keys if key in node.labels), None):
            values.setdefault(key, set()).add(node.labels[key])
    return tuple(Requirement(key, "In", tuple(sorted(values[key]))) for key in sorted(values))
