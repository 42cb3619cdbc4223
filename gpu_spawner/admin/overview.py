"""Summarizes the cluster for an admin: the state of each kind of GPU, who holds GPUs, and hidden nodes."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, get_args

from gpu_spawner.admission.candidates import Candidate, Drafts, find_candidates
from gpu_spawner.admission.limits import unlimited
from gpu_spawner.claims.claim import Claim
from gpu_spawner.cluster.nodes import SIMULATED_LABEL, Node
from gpu_spawner.cluster.servers import Server
from gpu_spawner.cluster.snapshot import Snapshot
from gpu_spawner.config.schema import GpuConfig
from gpu_spawner.gpus import hardware
from gpu_spawner.gpus.discovery import MODES, Gpu
from gpu_spawner.idle.rules import Watch
from gpu_spawner.usage.rules import holding_of

State = Literal["busy", "idle", "unknown_use", "foreign", "promised", "hidden", "free"]
"""The state of a GPU.

A `foreign` GPU is held by a pod that is not one of this hub's servers. A `promised` one is kept for a server
that is starting or waiting. A `hidden` one is unused, but on a node that is not offered.
"""
STATES: tuple[State, ...] = get_args(State)
_OURS: tuple[State, ...] = ("busy", "idle", "unknown_use")


class Kind(NamedTuple):
    """A kind of GPU as a user requests it, whatever its resource is called on each node."""

    model: str
    mode: str
    mig_profile: str


@dataclass(frozen=True, slots=True)
class Stock:
    """The numbers of one kind of GPU, in cards, shares or slices. None means unknown."""

    kind: Kind
    total: int | None
    """The number on existing nodes. It is the sum of `counts`, if all of those are known."""
    counts: Mapping[State, int | None]
    reserved: int
    startable: int | None
    """The number on machines that a pool can still start, or None if that is unlimited or unknown."""
    has_pool: bool


@dataclass(frozen=True, slots=True)
class Holder:
    server: Server
    watch: Watch | None
    """The server's reported activity, or None if it has not reported lately."""

    @property
    def state(self) -> State:
        use = self.watch and self.watch.use
        return "busy" if use == "busy" else "idle" if use == "idle" else "unknown_use"


@dataclass(frozen=True, slots=True)
class Overview:
    stocks: Sequence[Stock]
    holders: Sequence[Holder] | None
    """The servers, longest idle first, or None if the hub cannot read their pods."""
    hidden: Mapping[str, Sequence[Node]] | None
    """The nodes that are not offered, grouped by `Node.trouble` or a like reason.

    None if nodes are unread.
    """
    nodes: Mapping[str, Node]
    is_simulated: bool


def make_overview(
    snapshot: Snapshot, drafts: Drafts, config: GpuConfig, holders: Iterable[Holder] | None
) -> Overview:
    candidates = list(find_candidates(snapshot, drafts, config, unlimited(config)))
    ranked = None if holders is None else sorted(holders, key=_attention)
    nodes = {node.name: node for node in snapshot.running_nodes}
    return Overview(
        stocks=_stocks(candidates, snapshot, config, ranked),
        holders=ranked,
        hidden=None if snapshot.nodes is None else _hidden(candidates, nodes),
        nodes=nodes,
        is_simulated=any(node.labels.get(SIMULATED_LABEL) == "true" for node in nodes.values()),
    )


def is_waiter(claim: Claim) -> bool:
    """A change of GPU that is under way holds its GPUs in the line, but nobody waits."""
    return claim.is_in_line and not claim.is_switching


def kind_of(server: Server, node: Node | None, config: GpuConfig) -> Kind:
    holding = holding_of(server, node, config.resources)
    return Kind(holding.model, holding.mode, holding.mig_profile or "")


def kind_of_gpu(gpu: Gpu) -> Kind:
    return Kind(gpu.model, gpu.mode, gpu.mig_profile or "")


def _attention(holder: Holder) -> tuple[object, ...]:
    server, since = holder.server, holder.watch and holder.watch.idle_since
    return since is None, since or 0, not server.node, holder.state == "busy", server.user, server.name


def _stocks(
    candidates: Sequence[Candidate], snapshot: Snapshot, config: GpuConfig, holders: Sequence[Holder] | None
) -> list[Stock]:
    kinds = {candidate.key: kind_of_gpu(candidate.gpu) for candidate in candidates}
    tallies: defaultdict[Kind, Counter[str]] = defaultdict(Counter)
    aliased = {
        (candidate.node.name, candidate.supply.alias): candidate.key
        for candidate in candidates
        if candidate.supply.alias
    }
    ours: Counter[tuple[str, str]] = Counter()
    for holder in holders or ():
        server = holder.server
        if not (server.node and server.demand):
            continue
        for resource, units in server.demand.requests.items():
            key = aliased.get((server.node, resource), (server.node, resource))
            if key in kinds or (units and hardware.is_gpu_resource(resource, config.resources)):
                # The node may be unreadable, or have stopped advertising the GPUs that are held.
                kind = kinds.get(key) or kind_of(server, None, config)
                tallies[kind][holder.state] += units
                tallies[kind]["total"] += units
                ours[key] += units
    unpromised = replace(snapshot, promises=(), kept=())
    for candidate in candidates:
        tally = tallies[kinds[candidate.key]]
        if pool := candidate.node.planned_by:
            tally["pools"] += 1
            tally["unbounded"] += pool.max_nodes is None
            tally["startable"] += (
                snapshot.room(candidate.node, candidate.gpu.resource, candidate.draft) * candidate.is_open
            )
        else:
            _tally_rest(tally, candidate, snapshot, unpromised, ours[candidate.key])

    sees_nodes, sees_all = snapshot.nodes is not None, snapshot.coverage == "all"
    is_known = {
        state: holders is not None if state in _OURS else sees_all and holders is not None for state in STATES
    } | {"free": sees_all}
    return [
        Stock(
            kind=kind,
            total=tally["total"] if sees_nodes else None,
            counts={state: tally[state] if is_known[state] else None for state in STATES},
            reserved=tally["reserved"],
            startable=tally["startable"] if sees_nodes and not tally["unbounded"] else None,
            has_pool=bool(tally["pools"]),
        )
        for kind, tally in sorted(tallies.items(), key=lambda item: _display_order(item[0]))
    ]


def _tally_rest(
    tally: Counter[str], candidate: Candidate, snapshot: Snapshot, unpromised: Snapshot, ours: int
) -> None:
    """Counts a node's GPUs that this hub's servers do not hold.

    The counts are clamped, because the two pod watches can be a moment apart and `allocatable` can shrink
    below what running pods hold.
    """
    resource, rest = candidate.gpu.resource, max(0, candidate.supply.units - ours)
    # Foreign GPUs are derived from the room that is left, as in the form. So other workloads' DRA claims
    # count, and placeholder pods that would be preempted do not.
    foreign = max(0, rest - unpromised.room(candidate.node, resource, candidate.draft))
    free = (
        0
        if candidate.hidden
        else min(rest - foreign, snapshot.room(candidate.node, resource, candidate.draft))
    )
    tally["total"] += rest
    tally["foreign"] += foreign
    tally["free"] += free
    tally["hidden" if candidate.hidden else "promised"] += rest - foreign - free
    tally["reserved"] += candidate.supply.units * candidate.is_reserved


def _display_order(kind: Kind) -> tuple[object, ...]:
    return kind.model, [mode != kind.mode for mode in MODES], kind.mig_profile


def _hidden(candidates: Sequence[Candidate], nodes: Mapping[str, Node]) -> dict[str, list[Node]]:
    """Groups the nodes that are not offered by their reason, with the most common reason first."""
    reasons = {name: node.trouble for name, node in nodes.items() if node.trouble}
    reasons |= {
        candidate.node.name: candidate.hidden
        for candidate in candidates
        if candidate.hidden and not candidate.node.planned_by
    }
    groups: dict[str, list[Node]] = {}
    for name, reason in sorted(reasons.items()):
        groups.setdefault(reason, []).append(nodes[name])
    return dict(sorted(groups.items(), key=lambda item: -len(item[1])))
