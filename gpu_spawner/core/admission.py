"""The one decision that every way in leads to: a request and a snapshot give a verdict."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from gpu_spawner.core import hardware
from gpu_spawner.core.config import GpuConfig
from gpu_spawner.core.discovery import MODES, Gpu
from gpu_spawner.core.grant import Grant
from gpu_spawner.core.names import select_models, select_vendor
from gpu_spawner.core.nodes import HOSTNAME_LABEL
from gpu_spawner.core.offers import Drafts, Spot, by_kind, find_spots
from gpu_spawner.core.pods import Demand
from gpu_spawner.core.quantity import describe_amount
from gpu_spawner.core.request import Request, quote
from gpu_spawner.core.selectors import Pin, Requirement
from gpu_spawner.core.snapshot import Snapshot
from gpu_spawner.core.taints import Toleration
from gpu_spawner.core.wording import free_instead, kind_name, listing, subject

Reason = Literal["malformed", "impossible", "taken", "no_room", "unavailable"]


@dataclass(frozen=True, slots=True)
class Refusal:
    reason: Reason
    message: str


Verdict = Grant | Refusal


class _Refused(Exception):
    def __init__(self, reason: Reason, cause: str) -> None:
        self.reason, self.cause = reason, cause


def admit(request: Request, drafts: Drafts, snapshot: Snapshot, config: GpuConfig) -> Verdict:
    """Judge a request for at least one GPU. What cannot be known to be taken is admitted."""
    if snapshot.nodes is None:
        return Refusal(
            "unavailable",
            "The hub cannot read the cluster's list of GPUs. Start without a GPU, or try again in a moment; "
            "if this lasts, tell your admin.",
        )
    everywhere = list(find_spots(snapshot, drafts, config))
    try:
        suitable = _suitable(request, everywhere, snapshot)
        fitting = _fitting(request, suitable, snapshot)
    except _Refused as refused:
        return refuse(refused.reason, refused.cause, drafts, snapshot, config)
    gpu = min(by_kind(fitting), key=_preference)
    # Every node of that kind, not only those with room now: the scheduler's view is fresher than ours.
    spots = [spot for spot in suitable if spot.gpu == gpu]
    return Grant(
        resource=gpu.resource,
        count=request.count,
        gpu=gpu,
        shared=gpu.sharing is not None,
        tolerations=_tolerations(gpu.resource, spots, config),
        pins=tuple(_only_for(gpu, pin, everywhere) for pin in sorted({spot.supply.pin for spot in spots})),
    )


def confirm(grant: Grant, final: Demand, snapshot: Snapshot) -> Refusal | None:
    """The site's own code has the last word on the pod, and may have ruled out every granted node."""
    nodes = [node for node in snapshot.gpu_nodes if any(supply.gpu == grant.gpu for supply in node.supplies)]
    if not grant.gpu or not nodes or any(map(final.may_run_on, nodes)):
        return None
    cause = (
        f"No {kind_name(grant.gpu)} GPU can be used: the site's own changes to the pod rule out its nodes."
    )
    return Refusal("impossible", f"{cause} Start without a GPU, or tell your admin.")


def refuse(reason: Reason, cause: str, drafts: Drafts, snapshot: Snapshot, config: GpuConfig) -> Refusal:
    """A refusal that goes on to say what this user's pod could have instead."""
    usable = (
        spot
        for spot in find_spots(snapshot, drafts, config)
        if not spot.hidden and not snapshot.lacking(spot.node, _needs(spot, 1), spot.draft)
    )
    free = {
        gpu: sum(snapshot.room(spot.node, gpu.resource, spot.draft) for spot in spots)
        for gpu, spots in by_kind(usable).items()
    }
    return Refusal(reason, f"{cause} {free_instead(free, snapshot.coverage == 'all')}".strip())


def adopt(resource: str, demand: Demand, snapshot: Snapshot, config: GpuConfig) -> Grant:
    """The grant of a pod for which the site itself asked for GPUs.

    It is never refused or pinned: an autoscaler or a queue that we know nothing of may be waiting for it.
    """
    spots = [
        spot
        for spot in find_spots(snapshot, lambda model: [demand], config)
        if spot.gpu.resource == resource and not spot.hidden
    ]
    kinds = list(by_kind(spots))
    return Grant(
        resource=resource,
        count=demand.requests[resource],
        gpu=kinds[0] if len(kinds) == 1 else None,
        shared=resource.endswith(".shared") or any(gpu.sharing for gpu in kinds),
        tolerations=_tolerations(resource, spots, config),
    )


def _only_for(gpu: Gpu, pin: Pin, spots: Iterable[Spot]) -> Pin:
    """Rule out by name the rare nodes that have the same labels but another kind of GPU: HAMi's, Intel's."""
    lookalikes = {
        spot.node.labels.get(HOSTNAME_LABEL, spot.node.name)
        for spot in spots
        if spot.gpu.resource == gpu.resource
        and spot.gpu != gpu
        and all(requirement.matches(spot.node.labels) for requirement in pin)
    }
    return (*pin, Requirement(HOSTNAME_LABEL, "NotIn", tuple(sorted(lookalikes)))) if lookalikes else pin


def _preference(gpu: Gpu) -> tuple[object, ...]:
    """Leave the large cards to those who ask for them."""
    return MODES.index(gpu.mode), gpu.memory_gb is None, gpu.memory_gb or 0, gpu.sharing is not None


def _tolerations(resource: str, spots: Iterable[Spot], config: GpuConfig) -> tuple[Toleration, ...]:
    seen = sorted({taint for spot in spots for taint in spot.node.taints}, key=str)
    vendors = (
        Toleration(
            taint.key,
            None if hardware.is_gpu_resource(taint.key, config.resources) else taint.value,
            taint.effect,
        )
        for taint in seen
        if hardware.is_gpu_taint(taint.key, taint.value, config.resources)
    )
    return tuple(dict.fromkeys((hardware.usual_toleration(resource), *vendors, *config.tolerations)))


def _needs(spot: Spot, count: int) -> dict[str, int]:
    return {**spot.draft.requests, spot.gpu.resource: count}


def _keep(
    spots: Sequence[Spot], wanted: Callable[[Spot], bool], reason: Reason, cause: Callable[[], str]
) -> list[Spot]:
    if kept := [spot for spot in spots if wanted(spot)]:
        return kept
    raise _Refused(reason, cause())


def _suitable(request: Request, spots: list[Spot], snapshot: Snapshot) -> list[Spot]:
    """The spots that could serve the request if nothing else ran on the cluster."""

    def narrow(wanted: Callable[[Spot], bool], cause: Callable[[], str]) -> None:
        nonlocal spots
        spots = _keep(spots, wanted, "impossible", cause)

    def what() -> str:
        return subject(request, (spot.gpu for spot in spots))

    if request.model:
        models, vendor = select_models(request.model, snapshot.models), select_vendor(request.model)
        narrow(
            lambda spot: spot.gpu.model in models or spot.gpu.vendor == vendor,
            lambda: f"This cluster has no GPU that matches gpu_model {quote(request.model)}.",
        )
    narrow(lambda spot: True, lambda: "This cluster has no GPUs to offer, so gpu_count must be 0.")
    if request.mode:
        narrow(
            lambda spot: spot.gpu.mode == request.mode,
            lambda: f"No {what()} GPU is offered with gpu_mode {request.mode}.",
        )
    if request.mig_profile:
        narrow(
            lambda spot: spot.gpu.mig_profile == request.mig_profile,
            lambda: f"No {what()} GPU is offered with gpu_mig_profile {quote(request.mig_profile)}.",
        )
    if least := request.min_memory_gb:
        narrow(
            lambda spot: (spot.gpu.memory_gb or 0) >= least,
            lambda: f"No {what()} GPU is known to have the {least:g} GB that gpu_min_memory_gb asks for.",
        )
    narrow(
        lambda spot: not spot.hidden,
        lambda: (
            f"No {what()} GPU can be used now: every node that has one "
            f"{listing((spot.hidden or '' for spot in spots), 'or')}."
        ),
    )
    narrow(
        lambda spot: spot.at_most(spot.supply.units) >= request.count,
        lambda: (
            f"gpu_count is {request.count}, but one server can have at most "
            f"{max(spot.at_most(spot.supply.units) for spot in spots)} of the {what()} GPUs."
        ),
    )
    narrow(
        lambda spot: not _beyond_capacity(spot),
        lambda: (
            f"No node with {what()} GPUs is large enough: the server needs "
            f"{_shortage(spots, _beyond_capacity)}."
        ),
    )
    return spots


def _fitting(request: Request, suitable: list[Spot], snapshot: Snapshot) -> list[Spot]:
    """The spots that have room for it now."""

    def free(spot: Spot) -> int:
        return snapshot.room(spot.node, spot.gpu.resource, spot.draft)

    def lacking(spot: Spot) -> list[str]:
        return snapshot.lacking(spot.node, _needs(spot, request.count), spot.draft)

    def taken() -> str:
        what = subject(request, (spot.gpu for spot in suitable))
        total = sum(spot.supply.units for spot in suitable)
        if most := max(map(free, suitable)):
            cause = (
                f"No node has {request.count} {what} GPUs free: the most is {most}, and the rest are in use."
            )
        elif total == 1:
            cause = f"The only {what} GPU is in use."
        elif request.count == 1:
            cause = f"All {total} {what} GPUs are in use."
        else:
            cause = f"All {what} GPUs on nodes that have {request.count} or more are in use."
        return f"{cause} This hub has no waiting line for gpu_wait." if request.wait else cause

    unused = _keep(suitable, lambda spot: free(spot) >= request.count, "taken", taken)
    return _keep(
        unused,
        lambda spot: not lacking(spot),
        "no_room",
        lambda: (
            f"The free {subject(request, (spot.gpu for spot in unused))} GPUs are on nodes that are "
            f"otherwise full: the server needs {_shortage(unused, lacking)} beside them."
        ),
    )


def _beyond_capacity(spot: Spot) -> list[str]:
    return [name for name, n in spot.draft.requests.items() if n > spot.node.allocatable.get(name, 0)]


def _shortage(spots: Iterable[Spot], lacking: Callable[[Spot], list[str]]) -> str:
    """What is missing on the node that comes closest."""
    closest = min(spots, key=lambda spot: len(lacking(spot)))
    return listing(describe_amount(name, closest.draft.requests[name]) for name in lacking(closest))
