"""Finds the candidates for a pod. A candidate is one node's supply of one kind of GPU."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from gpu_spawner.admission.limits import ANYONE, Allowance
from gpu_spawner.admission.sizing import NO_FLOOR, Floor, floors_of
from gpu_spawner.admission.wording import Message, access, listing, worded
from gpu_spawner.cluster.fleet import CachingTuple
from gpu_spawner.cluster.nodes import Node
from gpu_spawner.cluster.pods import Demand
from gpu_spawner.cluster.room import Place, Places
from gpu_spawner.cluster.snapshot import Snapshot
from gpu_spawner.config.schema import GpuConfig
from gpu_spawner.gpus import hardware
from gpu_spawner.gpus.discovery import MODES, Gpu, Supply
from gpu_spawner.k8s.taints import Taint

TAINTED = "has the taint"
NOT_SELECTED = Message("is ruled out by the {author}'s node selector or affinity")
Drafts = Callable[[str], Sequence[Demand]]
"""Gives the site's pod for a model before a GPU is added, or one per profile if none is chosen yet."""


@dataclass(frozen=True, slots=True)
class Candidate:
    node: Node
    supply: Supply
    draft: Demand
    hidden: str | None
    """Why the pod cannot use the node, or None if it can."""
    is_allowed: bool
    """Whether the user's limits allow this model and mode."""
    is_reserved: bool
    is_by_alias: bool = False
    """Whether the pod asks for an extended resource that DRA serves, and has no claim to choose by."""
    floor: Floor = NO_FLOOR
    """The least CPU and memory for each of these GPUs. `draft` has enough for one, until it is `sized`."""

    @property
    def gpu(self) -> Gpu:
        return self.supply.gpu

    @property
    def key(self) -> tuple[str, str]:
        return self.node.name, self.gpu.resource

    @property
    def is_open(self) -> bool:
        return self.is_allowed and not self.hidden

    def at_most(self, units: int) -> int:
        """How many of these units one pod may have.

        It is one for shares, as two may be on the same card, and one for MIG slices, as CUDA uses only one.
        """
        return units if self.gpu.mode == "exclusive" else min(units, 1)


Candidates = CachingTuple[Candidate]


def why_hidden(node: Node, draft: Demand, config: GpuConfig, allowance: Allowance = ANYONE) -> str | None:
    """Why this pod cannot use the node, in words that follow "the node". None if it can."""
    return node.trouble or why_closed(node, draft, config, allowance)


def why_closed(node: Node, draft: Demand, config: GpuConfig, allowance: Allowance) -> str | None:
    """Why this pod could not use the node even if the node were well."""
    if not draft.selects(node):
        return worded(NOT_SELECTED)
    for each in config.reservations:
        if each.name not in allowance.reservations and each.selects(node.labels):
            return f"is reserved for {each.name}"
    for taint in (taint for taint in node.taints if taint.repels):
        if reservation := config.reservation_of(taint):
            if reservation.name not in allowance.reservations:
                return f"is reserved for {reservation.name}"
        elif not (
            hardware.is_gpu_taint(taint.key, taint.value, config.resources)
            or any(toleration.tolerates(taint) for toleration in draft.tolerations + config.tolerations)
            or is_pools_taint(taint, node, config)
            or (node.trouble and taint.is_lifecycle)
        ):
            return f"{TAINTED} {taint}, which is not tolerated"
    if draft.volumes and not draft.can_attach_volumes_to(node):
        return "cannot attach your storage, which is in another zone or on another node"
    if lacks_host_ipc(node, config):
        return "shares its GPUs by GKE's MPS, which needs `pod.allow_host_ipc` in gpu_config"
    return None


def lacks_host_ipc(node: Node, config: GpuConfig) -> bool:
    return not config.pod.allow_host_ipc and any(supply.gpu.needs_host_ipc for supply in node.supplies)


def is_pools_taint(taint: Taint, node: Node, config: GpuConfig) -> bool:
    return any(taint in pool.node_taints and pool.has(node.labels) for pool in config.pools)


def find_candidates(
    snapshot: Snapshot, drafts: Drafts, config: GpuConfig, allowance: Allowance
) -> Candidates:
    """Every candidate of the cluster. The result is cached until the nodes change, as most pods are alike."""
    by_model = {model: drafts(model) for model in snapshot.models}
    key = (
        by_model,
        allowance.models,
        allowance.modes,
        allowance.kinds,
        allowance.reservations,
        config,
        snapshot.startable_nodes,
    )

    def find() -> Candidates:
        floors = floors_of(snapshot, config)
        found = _candidates_on(snapshot.gpu_nodes, by_model, config, allowance)
        found = (replace(each, floor=floors[each.gpu]) if each.gpu in floors else each for each in found)
        return CachingTuple(sized(1, found))

    return snapshot.fleet.cached(key, find)


def sized(count: int, candidates: Iterable[Candidate]) -> list[Candidate]:
    """The candidates with the CPU and memory that this many GPUs come with. Equal drafts stay one object."""
    drafts: dict[tuple[int, Floor], Demand] = {}

    def resized(candidate: Candidate) -> Candidate:
        if (key := (id(candidate.draft), candidate.floor)) not in drafts:
            drafts[key] = candidate.floor.times(count).under(candidate.draft)
        return replace(candidate, draft=drafts[key])

    return [resized(candidate) if any(candidate.floor) else candidate for candidate in list(candidates)]


def _candidates_on(
    nodes: Iterable[Node], by_model: Mapping[str, Sequence[Demand]], config: GpuConfig, allowance: Allowance
) -> Iterator[Candidate]:
    models = allowance.allowed_models(by_model)
    for node in nodes:
        is_reserved = bool(allowance.reservations) and bool(config.reservations_on(node.labels, node.taints))
        for supply in node.supplies:
            for draft in by_model[supply.gpu.model]:
                if not (hidden := why_hidden(node, draft, config, allowance)):
                    break
            is_allowed = supply.gpu.model in models and allowance.allows_mode(supply.gpu.mode)
            is_allowed &= allowance.kinds is None or supply.gpu in allowance.kinds
            yield Candidate(node, supply, draft, hidden, is_allowed, is_reserved)


def serving(resource: str, candidates: Iterable[Candidate]) -> list[Candidate]:
    """The candidates for a pod whose own spec asks for this resource."""
    found = [
        candidate for candidate in candidates if resource in (candidate.gpu.resource, candidate.supply.alias)
    ]
    # A pod that asks by an alias may get any device of the node, so the user's limits must allow them all.
    barred = {candidate.node.name for candidate in found if not candidate.is_allowed}
    return [
        candidate
        if candidate.gpu.resource == resource
        else replace(
            candidate,
            draft=replace(candidate.draft, requests=candidate.supply.as_served(candidate.draft.requests)),
            is_allowed=candidate.node.name not in barred,
            is_by_alias=True,
        )
        for candidate in found
    ]


def places_of(count: int, candidates: Iterable[Candidate]) -> Places:
    """Where a pod with this many GPUs could run now, if there were room."""
    demands: dict[tuple[int, str], Demand] = {}

    def place(candidate: Candidate) -> Place:
        draft, resource = candidate.draft, candidate.gpu.resource
        if (key := (id(draft), resource)) not in demands:
            demands[key] = replace(draft, requests={**draft.requests, resource: count})
        is_shared = candidate.gpu.sharing is not None
        return Place(candidate.node, resource, demands[key], is_shared, candidate.is_reserved)

    return Places(place(candidate) for candidate in candidates if not candidate.node.trouble)


def by_kind(candidates: Iterable[Candidate]) -> dict[Gpu, list[Candidate]]:
    groups: dict[Gpu, list[Candidate]] = {}
    for candidate in candidates:
        groups.setdefault(candidate.gpu, []).append(candidate)
    return {gpu: groups[gpu] for gpu in sorted(groups, key=display_order)}


def display_order(gpu: Gpu) -> tuple[object, ...]:
    mode = MODES.index(gpu.mode)
    return gpu.model, mode, gpu.memory_gb or 0, gpu.mig_profile or "", gpu.sharing or "", gpu.resource


def describe_limit(allowance: Allowance) -> str:
    models = listing(allowance.models, "or") if allowance.models else ""
    modes = f"with {access(allowance.modes)}" if allowance.modes else ""
    groups = listing(allowance.groups_behind("models", "modes"))
    whose = f"Your limit as a member of {groups}" if groups else "Your limit"
    return " ".join(filter(None, (whose, "allows only", models, "GPUs", modes)))
