"""Judges a request against a snapshot of the cluster, for the form, links, REST and commands alike."""

from collections.abc import Container, Sequence
from dataclasses import replace

from gpu_spawner.admission.affinity import (
    off_reservations,
    pins_for,
    preference_for,
    tolerations_for,
)
from gpu_spawner.admission.candidates import (
    Candidate,
    Drafts,
    by_kind,
    display_order,
    find_candidates,
    places_of,
    why_closed,
)
from gpu_spawner.admission.filters import Refused, fits, kept_from, suitable, why_none_fits
from gpu_spawner.admission.grant import Grant
from gpu_spawner.admission.limits import ANYONE, Allowance
from gpu_spawner.admission.request import Request
from gpu_spawner.admission.verdicts import Reason, Refusal, Verdict
from gpu_spawner.admission.wording import Message, free_instead, gpus, kind_name, subject
from gpu_spawner.cluster.pods import Demand
from gpu_spawner.cluster.snapshot import CandidateKey, Snapshot, Want
from gpu_spawner.config.schema import GpuConfig
from gpu_spawner.gpus.discovery import MODES, Gpu

UNREADABLE = Refusal(
    "unavailable",
    "The hub cannot read the cluster's list of GPUs. Start without a GPU, or try again in a moment; "
    "if this lasts, tell your admin.",
)


def admit(
    request: Request, drafts: Drafts, snapshot: Snapshot, config: GpuConfig, allowance: Allowance = ANYONE
) -> Verdict:
    """Judge a request for at least one GPU. A GPU counts as free unless it is known to be taken."""
    if cause := allowance.why_not(request.count):
        return Refusal("limit", cause)
    if not snapshot.is_readable:
        return UNREADABLE
    everywhere = find_candidates(snapshot, drafts, config, allowance)
    try:
        candidates = everywhere.cached(request, lambda: suitable(request, everywhere, snapshot, allowance))
    except Refused as refused:
        return refusal_with_offers(refused.reason, refused.why, everywhere, snapshot, allowance)
    tiers = candidates.cached("tiers", lambda: _tiers(candidates, request))
    kept = kept_from(request.count, candidates, snapshot)
    with_room = (
        tier[0] for tier in tiers if any(fits(request.count, candidate, snapshot) for candidate in tier)
    )
    if best := next(with_room, None):
        gpu, running = best.gpu, (s for s in candidates if s.gpu == best.gpu and not s.node.planned_by)
        starts_machine = bool(best.node.planned_by) and not any(
            fits(request.count, s, snapshot) for s in running
        )
    elif request.wait and config.pod.scheduler and (open_ := _first_not_kept(tiers, kept)):
        gpu, starts_machine = open_.gpu, False  # the pod waits in that scheduler's queue
    else:
        full = why_none_fits(request, candidates, snapshot)
        return refusal_with_offers(full.reason, full.why, everywhere, snapshot, allowance)

    def grant() -> Grant:
        # The grant allows every node of this kind, even a full one, because the scheduler's view is fresher
        # than the snapshot. If a machine must start, it names only pools, whose labels the autoscaler knows.
        chosen = [
            candidate
            for candidate in candidates
            if candidate.gpu == gpu
            and candidate.key not in kept
            and (candidate.node.planned_by or not starts_machine)
        ]
        pins = pins_for(chosen, everywhere, snapshot, kept)
        return Grant(
            resource=gpu.resource,
            count=request.count,
            gpu=gpu,
            shared=gpu.sharing is not None,
            tolerations=tolerations_for(gpu.resource, chosen, config, allowance),
            pins=off_reservations(pins, chosen, config, allowance),
            preferred=preference_for(chosen),
            reservations=allowance.reservations,
            startup_seconds=startup_seconds(chosen),
            starts_machine=starts_machine,
            queue=allowance.queue,
            places=places_of(request.count, chosen),
        )

    return candidates.cached((gpu, starts_machine, kept, allowance.queue), grant)


def awaits(
    request: Request, drafts: Drafts, snapshot: Snapshot, config: GpuConfig, allowance: Allowance
) -> Want:
    """The GPUs that a request in line is waiting for."""
    everywhere = find_candidates(snapshot, drafts, config, allowance)
    return everywhere.cached(
        ("awaited", request), lambda: _want(request, everywhere, snapshot, config, allowance)
    )


def _want(
    request: Request,
    everywhere: Sequence[Candidate],
    snapshot: Snapshot,
    config: GpuConfig,
    allowance: Allowance,
) -> Want:
    try:
        candidates = suitable(request, as_if_well(everywhere, config, allowance), snapshot, allowance)
    except Refused:
        return Want(gpus(request.count))
    return want_of(request, candidates)


def as_if_well(candidates: Sequence[Candidate], config: GpuConfig, allowance: Allowance) -> list[Candidate]:
    """The candidates as if their nodes were healthy, because a request in line can wait for them too."""
    return [
        replace(candidate, hidden=why_closed(candidate.node, candidate.draft, config, allowance))
        if candidate.node.trouble
        else candidate
        for candidate in candidates
    ]


def want_of(request: Request, candidates: Sequence[Candidate]) -> Want:
    what = subject(request.model, (candidate.gpu for candidate in candidates))
    keys = frozenset(candidate.key for candidate in candidates)
    return Want(gpus(request.count, what), keys, places_of(request.count, candidates))


def confirm(grant: Grant, final: Demand, snapshot: Snapshot) -> Refusal | None:
    """Refuse the finished pod if the site's own hooks have ruled out every node that has the granted GPU."""
    is_ruled_out = False
    for node in snapshot.gpu_nodes:
        if any(supply.gpu == grant.gpu for supply in node.supplies):
            if final.may_run_on(node):
                return None
            is_ruled_out = True
    if not (grant.gpu and is_ruled_out):
        return None
    cause = (
        f"No {kind_name(grant.gpu)} GPU can be used: the site's own changes to the pod rule out its nodes."
    )
    return Refusal("impossible", cause, "Start without a GPU, or tell your admin.")


def refuse(
    reason: Reason, cause: str, drafts: Drafts, snapshot: Snapshot, config: GpuConfig, allowance: Allowance
) -> Refusal:
    """A refusal for the given cause, which also lists the GPUs that this user could have now."""
    return refusal_with_offers(
        reason, cause, find_candidates(snapshot, drafts, config, allowance), snapshot, allowance
    )


def refusal_with_offers(
    reason: Reason,
    why: Message | str,
    everywhere: Sequence[Candidate],
    snapshot: Snapshot,
    allowance: Allowance,
) -> Refusal:
    """A refusal that also lists the GPUs which this user could have now."""
    if allowance.why_not(1):
        return Refusal(reason, why)
    free: dict[Gpu, int] = {}
    startable: list[Gpu] = []
    usable = (s for s in everywhere if s.is_open and fits(1, s, snapshot))
    for gpu, candidates in by_kind(usable).items():
        if running := [candidate for candidate in candidates if not candidate.node.planned_by]:
            free[gpu] = sum(_usable(candidate, snapshot) for candidate in running)
        else:
            startable.append(gpu)
    is_known = snapshot.coverage == "all"
    if others := free_instead(free, startable, is_known):
        return Refusal(reason, why, others, names_other_gpus=True)
    return Refusal(reason, why, "No other GPU is free now; you can start without one." if is_known else "")


def _usable(candidate: Candidate, snapshot: Snapshot) -> int:
    """Its free GPUs, as far as the node has their floor left. The offers count in the same way."""
    node, draft = candidate.node, candidate.draft
    needs = {candidate.gpu.resource: 1, **candidate.floor.amounts}.items()
    return min((snapshot.room(node, name, draft) - draft.beside.get(name, 0)) // n for name, n in needs)


def startup_seconds(candidates: Sequence[Candidate]) -> float:
    return max((pool.startup for candidate in candidates if (pool := candidate.node.planned_by)), default=0)


def _tiers(candidates: Sequence[Candidate], request: Request) -> list[list[Candidate]]:
    """Group the candidates that are equally good and of one kind of GPU. The best group comes first."""
    tiers: dict[object, list[Candidate]] = {}
    for candidate in candidates:
        tier = candidate.gpu, candidate.is_reserved, not candidate.node.planned_by
        tiers.setdefault(tier, []).append(candidate)
    return sorted(tiers.values(), key=lambda tier: preference(tier[0], bool(request.min_memory_gb)))


def _first_not_kept(tiers: Sequence[Sequence[Candidate]], kept: Container[CandidateKey]) -> Candidate | None:
    return next((candidate for tier in tiers for candidate in tier if candidate.key not in kept), None)


def preference(candidate: Candidate, needs_memory: bool = False) -> tuple[object, ...]:
    """A sort key that puts reserved nodes first, then running nodes, then whole and small cards."""
    gpu = candidate.gpu
    return (
        not candidate.is_reserved,
        bool(candidate.node.planned_by),
        needs_memory and gpu.sharing is not None,  # others may have used up a shared GPU's memory
        MODES.index(gpu.mode),
        gpu.memory_gb is None,
        gpu.memory_gb or 0,
        gpu.sharing is not None,
        display_order(gpu),
    )
