"""Runs the hub's admission for a workload's pod, which will be created later and perhaps many times."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from gpu_spawner.admission.admit import admit
from gpu_spawner.admission.candidates import find_candidates
from gpu_spawner.admission.grant import Grant
from gpu_spawner.admission.limits import Allowance
from gpu_spawner.admission.request import Request
from gpu_spawner.admission.verdicts import Refusal, Verdict
from gpu_spawner.admission.wording import COMMAND_TERMS, kind_name, listing, worded
from gpu_spawner.cluster.nodes import HOSTNAME_LABEL, Node
from gpu_spawner.cluster.pods import Demand
from gpu_spawner.cluster.snapshot import Snapshot
from gpu_spawner.config.policy import RESERVATION_LABEL, Reservation
from gpu_spawner.config.schema import GpuConfig
from gpu_spawner.k8s.documents import InputError
from gpu_spawner.k8s.selectors import Pin, Requirement
from gpu_spawner.k8s.taints import Taint

_TERMS = {**COMMAND_TERMS, "pod": "pod", "author": "manifest"}


def admit_later(
    request: Request,
    draft: Demand,
    replicas: int,
    snapshot: Snapshot,
    config: GpuConfig,
    reservation: Reservation | None,
) -> tuple[Grant, list[str]]:
    """A grant that does not depend on which GPUs are in use, and warnings about those that are.

    Raises InputError if no node or pool could ever serve the request.
    """
    config = config.without_floors
    allowance = Allowance(reservations=frozenset([reservation.name] if reservation else []))
    if reservation:
        snapshot = _within(reservation, snapshot, config)

    def judge(asked: Request, cluster: Snapshot) -> Verdict:
        return admit(asked, lambda model: [draft], cluster, config, allowance)

    def explain(refusal: Refusal) -> str:
        terms = {**_TERMS, "cluster": f"The reservation {reservation.name}"} if reservation else _TERMS
        cause = worded(refusal.why, terms)
        return f"{cause} {refusal.instead}" if refusal.names_other_gpus else cause

    # A pool that is at `max_nodes` now may have no node when the pod is created, so it needs its own pin.
    pools = [pool.model_copy(update={"max_nodes": None}) for pool in snapshot.pools if pool.max_nodes != 0]
    idle = Snapshot(snapshot.nodes, coverage="none", pools=pools)
    grant = judge(request, idle)
    if isinstance(grant, Refusal):
        idle = replace(idle, nodes=list(map(_recovered, idle.running_nodes)))
        grant = judge(request, idle)
    if isinstance(grant, Refusal):
        raise InputError(explain(grant))
    gpu = grant.gpu
    assert gpu, "admission always names the kind"

    warnings = []
    now = judge(replace(request, model=gpu.model, mode=gpu.mode, mig_profile=gpu.mig_profile), snapshot)
    if isinstance(now, Refusal):
        warnings.append(f"its pods would have to wait now. {explain(now)}")
    candidates = [s for s in find_candidates(idle, lambda model: [draft], config, allowance) if s.gpu == gpu]
    most = sum(candidate.supply.units // request.count for candidate in candidates if candidate.is_open)
    if replicas > most and not any(candidate.node.planned_by for candidate in candidates):
        warnings.append(
            f"it runs {replicas} pods at once, and the {kind_name(gpu)} GPUs are enough for {most}."
        )
    if reservation:
        grant, unused = _confined(grant, [candidate.node for candidate in candidates], idle, reservation)
        warnings += unused
    return grant, warnings


def _recovered(node: Node) -> Node:
    """The node as if it were ready and not cordoned, which it may be by the time that the pod is created."""
    if not node.supplies or any(taint.means_leaving for taint in node.taints):
        return node
    return replace(node, trouble=None, taints=tuple(taint for taint in node.taints if not taint.is_lifecycle))


def _within(reservation: Reservation, snapshot: Snapshot, config: GpuConfig) -> Snapshot:
    def is_its(labels: Mapping[str, str], taints: Collection[Taint]) -> bool:
        return reservation in config.reservations_on(labels, taints)

    nodes = [node for node in snapshot.running_nodes if is_its(node.labels, node.taints)]
    pools = [pool for pool in snapshot.pools if is_its(pool.node_selector, pool.node_taints)]
    if not nodes and not pools:
        if reservation.node_selector:
            raise InputError(f"no GPU node matches the node_selector of the reservation {reservation.name}")
        raise InputError(
            f"no GPU node has the taint {reservation.toleration.as_taint()}: "
            f"run `gpu-spawner reserve {reservation.name}` first"
        )
    return replace(snapshot, nodes=nodes, pools=pools, promises=())


def _confined(
    grant: Grant, nodes: Sequence[Node], snapshot: Snapshot, reservation: Reservation
) -> tuple[Grant, list[str]]:
    """The grant with affinity that keeps the pod on these reserved nodes, and any warning.

    A toleration only lets a pod onto the nodes. Affinity cannot name a taint, so it names each node's pool,
    or else the label that `reserve` gave it, or else its host name. A `node_selector` serves as it is.
    """
    marks: set[Pin] = set()
    names, warnings = set(), []
    for node in nodes:
        if selector := reservation.node_selector:
            marks.add(tuple(Requirement(key, "In", (value,)) for key, value in selector.items()))
        elif pool := next((pool for pool in snapshot.pools if pool.has(node.labels)), None):
            marks.add(pool.pin)
        elif RESERVATION_LABEL in node.labels:
            marks.add((Requirement(RESERVATION_LABEL, "In", (node.labels[RESERVATION_LABEL],)),))
        else:
            names.add(node.labels.get(HOSTNAME_LABEL, node.name))
    # Karpenter ignores a pod that has a host name in any of its terms, so a pool that can grow comes first.
    if names and grant.startup_seconds:
        warnings.append(
            f"its pods will not use {listing(sorted(names))}, because a host name in their affinity can keep "
            f"the reservation's pool from growing. Give each such node the label "
            f"{RESERVATION_LABEL}={reservation.name}, and run this command again."
        )
    elif names:
        marks.add((Requirement(HOSTNAME_LABEL, "In", tuple(sorted(names))),))
    pins: list[Pin] = []
    for pin in grant.pins or [()]:  # a grant that comes by a ResourceClaim has no pins
        pins += (
            [pin] if any(set(mark) <= set(pin) for mark in marks) else [pin + mark for mark in sorted(marks)]
        )
    return replace(grant, pins=tuple(dict.fromkeys(pins)), preferred=()), warnings
