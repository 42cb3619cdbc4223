"""Edits a workload's pod as the hub edits a server's pod."""

import json

from gpu_spawner.admission.dra_claims import needs_claim
from gpu_spawner.admission.kueue import rule_out_other_flavors, why_never_admitted
from gpu_spawner.admission.placement import (
    Manifest,
    apply_grant,
    off_reserved_nodes,
    place_on_cpu,
    withdraw_own_request,
    without_conflicts,
)
from gpu_spawner.admission.request import Request
from gpu_spawner.admission.wording import gpus, kind_name, listing
from gpu_spawner.cli.inject.admission import admit_later
from gpu_spawner.cli.inject.kinds import OWNER_LABELS, Workload
from gpu_spawner.cli.inject.queues import enqueue, is_in_kueue
from gpu_spawner.cli.inject.receivers import usual_receiver
from gpu_spawner.cli.inject.templates import attach_template
from gpu_spawner.cli.inject.undo import as_written, displaced, with_record
from gpu_spawner.cluster.pods import read_demand
from gpu_spawner.cluster.snapshot import Snapshot
from gpu_spawner.cluster.unmanaged import may_use_unmanaged_gpu
from gpu_spawner.config.policy import Reservation
from gpu_spawner.config.schema import GpuConfig
from gpu_spawner.k8s.documents import InputError, reading
from gpu_spawner.k8s.selectors import Requirement

_UNMANAGED = "it seems to get a GPU in a way of its own, such as a ResourceClaim, which is left as it is."


def give_gpu(
    workload: Workload,
    request: Request,
    snapshot: Snapshot,
    config: GpuConfig,
    reservation: Reservation | None = None,
    container: str | None = None,
) -> tuple[list[str], list[Manifest]]:
    """Edit the workload in place. Return the messages for its author, and the claim templates it needs."""
    receiver = container or usual_receiver(workload, config)
    with reading(workload.title):
        current = workload.read_pod()
        if node := current["spec"].get("nodeName"):
            raise InputError(f"its nodeName sends it to {node} past the scheduler: remove that line")
        written = _as_written(current)
        draft = _make_way(written, request, snapshot, config, reservation)
        demand = read_demand(draft["spec"])
        grant, warnings = admit_later(request, demand, workload.replicas, snapshot, config, reservation)
        placed = apply_grant(draft, grant, config, snapshot.nodes, receiver)
        if config.pod.scheduler:
            enqueue(placed, workload, config.pod.scheduler)
        if is_in_kueue(placed):
            if cause := why_never_admitted(placed["spec"]):
                raise InputError(cause)
            rule_out_other_flavors(placed["spec"], grant, config, snapshot.nodes)
        assert grant.gpu
        warnings += [_UNMANAGED] if may_use_unmanaged_gpu(draft) else []
        outcome = f"{gpus(grant.count, kind_name(grant.gpu))} for the container {receiver}."
        templates = [attach_template(placed, grant, workload)] if needs_claim(grant) else []
        if templates and not workload.is_object:
            warnings.append(f"create this in the workspace's namespace first: {json.dumps(templates.pop())}")
        return _finish(workload, written, placed, outcome, warnings), templates


def give_no_gpu(workload: Workload, config: GpuConfig) -> list[str]:
    """Take the GPUs from the workload, in place. Return the messages for its author."""
    with reading(workload.title):
        written = _as_written(workload.read_pod())
        draft = withdraw_own_request(written, config, (), for_cpu=True)
        if may_use_unmanaged_gpu(draft):
            workload.write_pod(written)
            return [f"Warning: {workload.title}: {_UNMANAGED}"]
        placed = off_reserved_nodes(place_on_cpu(draft, config, None), config)
        return _finish(workload, written, placed, "no GPU.", [])


def _make_way(
    pod: Manifest, request: Request, snapshot: Snapshot, config: GpuConfig, reservation: Reservation | None
) -> Manifest:
    """The pod without its own GPUs, and without the labels that contradict the request."""

    def is_served(kept: set[Requirement]) -> bool:
        demand = read_demand(withdraw_own_request(pod, config, kept)["spec"])
        try:
            admit_later(request, demand, 1, snapshot, config, reservation)
        except InputError:
            return False
        return True

    own = read_demand(pod["spec"])
    # A count alone says nothing against the model that the manifest selects.
    fixed = own.requirements if request == Request(request.count) else ()
    return withdraw_own_request(pod, config, without_conflicts(own, fixed, config, is_served))


def _as_written(pod: Manifest) -> Manifest:
    return ({OWNER_LABELS: {}} if OWNER_LABELS in pod else {}) | as_written(pod)


def _finish(
    workload: Workload, written: Manifest, placed: Manifest, outcome: str, warnings: list[str]
) -> list[str]:
    workload.write_pod(with_record(written, placed))
    if gone := displaced(written, placed):
        outcome += f" Replaced or removed: {listing(gone)}."
    return [f"{workload.title}: {outcome}", *(f"Warning: {workload.title}: {each}" for each in warnings)]
