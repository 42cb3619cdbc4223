"""Judges a pod that asks for GPUs by itself, because a profile or the site's own code said so."""

from collections.abc import Mapping, Sequence, Set
from typing import Any

from gpu_spawner.admission.admit import (
    UNREADABLE,
    as_if_well,
    preference,
    refusal_with_offers,
    startup_seconds,
    want_of,
)
from gpu_spawner.admission.affinity import (
    off_reservations,
    pins_for,
    preference_for,
    tolerations_for,
)
from gpu_spawner.admission.candidates import (
    Candidate,
    by_kind,
    describe_limit,
    find_candidates,
    places_of,
    serving,
    sized,
)
from gpu_spawner.admission.filters import Refused, fits, kept_from, why_none_fits
from gpu_spawner.admission.grant import Grant
from gpu_spawner.admission.limits import ANYONE, Allowance
from gpu_spawner.admission.request import Request
from gpu_spawner.admission.verdicts import Refusal, Verdict
from gpu_spawner.admission.wording import gpus, listing, subject
from gpu_spawner.cluster.pods import Demand
from gpu_spawner.cluster.pools import may_grow
from gpu_spawner.cluster.snapshot import CandidateKey, Snapshot, Want
from gpu_spawner.config.schema import GpuConfig
from gpu_spawner.gpus import hardware

_QUEUEING_SCHEDULERS = ("yunikorn", "volcano", "kai-scheduler", "runai-scheduler", "koord-scheduler")


def goes_to_a_queue(pod: Mapping[str, Any], config: GpuConfig) -> bool:
    """Whether a queueing scheduler handles the pod. It may then wait for GPUs, or preempt other pods."""
    return bool(
        config.pod.scheduler
        or pod["spec"].get("schedulerName") in _QUEUEING_SCHEDULERS
        or pod["spec"].get("schedulingGates")
        or "kueue.x-k8s.io/queue-name" in (pod.get("metadata", {}).get("labels") or {})
    )


def adopt(
    resource: str,
    demand: Demand,
    snapshot: Snapshot,
    config: GpuConfig,
    allowance: Allowance = ANYONE,
    is_queued: bool = False,
    is_fully_known: bool = False,
) -> Verdict:
    """Hold the pod to the user's limits, and keep it from the GPUs that the line is waiting for.

    If its GPUs are taken, the pod is refused only on a cluster that cannot grow. On any other cluster, an
    autoscaler that the hub cannot see may add a node. `is_fully_known` says that `demand` has all of the
    pod's scheduling constraints.
    """
    if cause := allowance.why_not(hardware.count_gpus(demand.requests, config.resources)):
        return Refusal("limit", cause)
    count = demand.requests[resource]
    everywhere = find_candidates(snapshot, lambda _: [demand], config, allowance)
    candidates = [
        candidate for candidate in sized(count, serving(resource, everywhere)) if not candidate.hidden
    ]
    is_limited = any(each is not None for each in (allowance.models, allowance.modes, allowance.kinds))
    # Where DRA serves the resource from several models on one node, the pod may get any mix of them.
    is_mixed = any(len(candidate.node.supplies_of(resource)) > 1 for candidate in candidates)
    can_tell = not is_queued and not is_mixed
    try:
        if not candidates and (name := _reservation_of_all(resource, everywhere, config)):
            raise Refused("impossible", f"This profile's GPUs are reserved for {name}.")
        if is_limited:
            if not snapshot.is_readable:
                return UNREADABLE
            if not (candidates := [each for each in candidates if each.is_allowed]):
                limit = describe_limit(allowance)
                raise Refused("limit", f"{limit}, and this profile's GPUs are not known to be such.")
        if candidates and can_tell and not (config.pools or may_grow(snapshot.fleet)):
            _refuse_if_full(count, candidates, snapshot)
        kept = _for_the_line(count, candidates, snapshot)
        candidates = [each for each in candidates if each.key not in kept]
        if kept and not candidates:
            raise Refused("taken", "This profile's GPUs are in use, or kept for those waiting in line.")
    except Refused as refused:
        return refusal_with_offers(refused.reason, refused.why, everywhere, snapshot, allowance)

    # A pod that could get one of several kinds is sent to a free one, so that its grant can name the kind.
    may_choose = can_tell and is_fully_known and snapshot.coverage == "all" and len(by_kind(candidates)) > 1
    best = _best_free(count, candidates, demand, snapshot) if may_choose else None
    candidates = [candidate for candidate in candidates if not best or candidate.gpu == best.gpu]
    kinds = list(by_kind(candidates))
    pins = pins_for(candidates, everywhere, snapshot, kept) if is_limited or kept or best else ()
    return Grant(
        resource=resource,
        count=count,
        gpu=kinds[0] if len(kinds) == 1 else None,
        shared=resource.endswith(".shared") or any(gpu.sharing for gpu in kinds),
        tolerations=tolerations_for(resource, candidates, config, allowance),
        pins=off_reservations(pins, candidates, config, allowance),
        preferred=preference_for(candidates),
        reservations=allowance.reservations,
        queue=allowance.queue,
        is_sites_own=True,
        may_be_mps=any(gpu.is_mps for gpu in kinds),
        startup_seconds=startup_seconds(candidates),
        places=places_of(count, candidates),
    )


def awaited_by(
    resource: str, demand: Demand, snapshot: Snapshot, config: GpuConfig, allowance: Allowance
) -> Want:
    """The GPUs that a pod with its own request is waiting for in line."""
    everywhere = find_candidates(snapshot, lambda _: [demand], config, allowance)

    def want() -> Want:
        count, serve = demand.requests[resource], serving(resource, as_if_well(everywhere, config, allowance))
        candidates = [each for each in sized(count, serve) if each.is_open and _is_large_enough(each)]
        return want_of(Request(count), candidates) if candidates else Want(gpus(count))

    return everywhere.cached(("awaited", resource), want)


def _reservation_of_all(resource: str, everywhere: Sequence[Candidate], config: GpuConfig) -> str:
    """The reservations that lend such GPUs, if the pod's selectors leave it no others. It may borrow them."""
    nodes = [each.node for each in serving(resource, everywhere) if each.draft.selects(each.node)]
    held = [config.reservations_on(node.labels, node.taints) for node in nodes]
    return listing(each.name for its in held for each in its if each.lend) if all(held) else ""


def _for_the_line(count: int, candidates: Sequence[Candidate], snapshot: Snapshot) -> Set[CandidateKey]:
    """A pod with no room now would take the next GPU that is given back, so it avoids all awaited ones."""
    if not snapshot.line or any(fits(count, candidate, snapshot) for candidate in candidates):
        return kept_from(count, candidates, snapshot)
    return {candidate.key for candidate in candidates} & snapshot.awaited


def _refuse_if_full(count: int, candidates: Sequence[Candidate], snapshot: Snapshot) -> None:
    what = subject(None, (candidate.gpu for candidate in candidates))
    too_large = f"No node with {what} GPUs has the {gpus(count)}, CPU and memory that this profile asks for."
    if not (candidates := list(filter(_is_large_enough, candidates))):
        raise Refused("impossible", too_large)
    if not any(fits(count, candidate, snapshot) for candidate in candidates):
        raise why_none_fits(Request(count), candidates, snapshot)


def _is_large_enough(candidate: Candidate) -> bool:
    """GPUs are counted by the supply's units, because `allocatable` lacks those that others hold by DRA."""
    return all(
        amount
        <= (candidate.supply.units if name == candidate.gpu.resource else candidate.node.capacity(name))
        for name, amount in candidate.draft.requests.items()
    )


def _best_free(
    count: int, candidates: Sequence[Candidate], demand: Demand, snapshot: Snapshot
) -> Candidate | None:
    """The best running candidate that has room. The site's preferred affinity outranks `preference`."""
    free = (
        candidate
        for candidate in candidates
        if not candidate.node.planned_by and fits(count, candidate, snapshot)
    )
    return min(
        free, key=lambda candidate: (-demand.score(candidate.node), preference(candidate)), default=None
    )
