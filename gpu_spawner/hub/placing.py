"""Writes the verdict into KubeSpawner's pod. A pod that asks for GPUs by itself is judged here."""

import json

from gpu_spawner.admission.candidates import describe_limit
from gpu_spawner.admission.limits import Allowance
from gpu_spawner.admission.own_gpus import goes_to_a_queue
from gpu_spawner.admission.placement import (
    Manifest,
    off_reserved_nodes,
    own_gpu_resource,
    place_on_cpu,
    place_on_gpu,
)
from gpu_spawner.admission.server_container import fit_to_grant, image_notice
from gpu_spawner.admission.tolerations import close_reservations
from gpu_spawner.admission.verdicts import Refusal
from gpu_spawner.claims.asks import OwnGpus
from gpu_spawner.claims.claim import Claim
from gpu_spawner.claims.durations import duration_of, lease_under
from gpu_spawner.claims.standings import accounts_for
from gpu_spawner.cluster.annotations import (
    CLAIMED_GPUS_ANNOTATION,
    GROUPS_ANNOTATION,
    LEASE_ANNOTATION,
    USER_ANNOTATION,
)
from gpu_spawner.cluster.lease import Lease
from gpu_spawner.cluster.pods import read_demand
from gpu_spawner.cluster.pools import may_grow
from gpu_spawner.cluster.servers import LEASE
from gpu_spawner.cluster.unmanaged import count_all_gpus, may_use_unmanaged_gpu, unmanaged_gpus
from gpu_spawner.hub.judging import refuse_unless_countable
from gpu_spawner.hub.launch import Launch
from gpu_spawner.hub.site_claims import claimed_gpus
from gpu_spawner.kube.cluster import WatchedCluster

_NO_CPU_NODE = Refusal(
    "impossible",
    "This hub has no node on which your server could run without a GPU.",
    "Start with one, or ask your admin.",
)


def place(launch: Launch, pod: Manifest) -> Manifest:
    """Edits the pod by its grant, or else by what is known of the cluster now."""
    spawner, cluster, config = launch.spawner, launch.cluster, launch.config
    if grant := launch.placed_by:
        pod = place_on_gpu(pod, grant, config, launch.id, cluster.nodes)
        pod = fit_to_grant(pod, grant, cluster.constraints.defaults.get(spawner.namespace, {}))
        groups = sorted(group.name for group in spawner.user.groups)
        pod["metadata"]["annotations"][GROUPS_ANNOTATION] = json.dumps(groups)
        pod["metadata"]["annotations"][USER_ANNOTATION] = cluster.roster.id_of(spawner.user.name) or ""
    elif not may_use_unmanaged_gpu(pod):
        before, pod = pod, place_on_cpu(pod, config, cluster.nodes)
        if pod["spec"].get("tolerations") != before["spec"].get("tolerations") and _has_no_node(pod, cluster):
            launch.has_changed_sites_pod = True
    elif config.reservations:
        close_reservations(pod["spec"], spawner.gpu_allowance().reservations, config, cluster.nodes)
    return pod


async def place_when_free(launch: Launch, pod: Manifest) -> Manifest:
    """The last word on a pod, after a wait in line for a profile's own GPUs if the user will wait.

    All of its GPUs count toward the user's limits from here on.
    """
    spawner, cluster, config = launch.spawner, launch.cluster, launch.config
    if claimed := await claimed_gpus(spawner, pod):
        annotations = pod["metadata"].get("annotations") or {}
        pod["metadata"]["annotations"] = annotations | {CLAIMED_GPUS_ANNOTATION: str(claimed)}
    if count_all_gpus(pod, config.resources) and not launch.granted:
        launch.wants_gpu = True
        resource = own_gpu_resource(pod, config)
        allowance = spawner.gpu_allowance()
        if resource or allowance.counts_gpus or any(each.needs_ledger for each in allowance.choices(None)):
            await refuse_unless_countable(launch)
        if resource:
            await _claim_own_gpus(launch, pod, resource)
    await launch.refuse_if_ended()
    pod = place(launch, pod)
    if grant := launch.placed_by:
        if notice := image_notice(pod, grant, spawner.overridden_image):
            launch.tell(notice)
    elif any(each.node_selector for each in config.reservations):
        # Not in `place`, after which a subclass may still give the pod a GPU that admission could not reach.
        pod = off_reserved_nodes(pod, config, spawner.gpu_allowance().reservations)
        launch.has_changed_sites_pod |= _has_no_node(pod, cluster)
    if launch.declines_gpu and (refusal := why_no_cpu_node(pod, cluster)):
        await launch.refuse(refusal)
    lease = launch.claim.lease if launch.claim else None
    if unmanaged_gpus(pod, config.resources):
        if isinstance(verdict := judge_unmanaged(launch, pod), Refusal):
            await launch.refuse(verdict)
        lease = lease or verdict
    if lease and lease != Lease():
        annotations = pod["metadata"].get("annotations") or {}
        pod["metadata"]["annotations"] = annotations | {LEASE_ANNOTATION: LEASE.dump_json(lease).decode()}
    gpus, key = count_all_gpus(pod, config.resources), spawner.server_key
    if launch.granted:
        launch.controller.confirm(launch.id, gpus, cluster.constraints.demand_of(pod, spawner.namespace))
    else:
        launch.controller.end_kept(key)
        if gpus:
            launch.controller.count(Claim(launch.id, *key, gpus, account=lease.account if lease else None))
    return pod


async def _claim_own_gpus(launch: Launch, pod: Manifest, resource: str) -> None:
    constraints, config, namespace = launch.cluster.constraints, launch.config, launch.spawner.namespace
    demand = constraints.demand_of(pod, namespace, config.pod.runtime_class)
    ask = OwnGpus(
        resource, demand, goes_to_a_queue(pod, config), constraints.knows_all_of(pod, namespace), launch.terms
    )
    # The hub's timeout was fixed before there was a pod, and only a lengthened one allows for a wait.
    may_linger = launch.start_timeout is not None
    claim = await launch.claim_gpus(ask, count_all_gpus(pod, config.resources), may_linger)
    if refusal := claim.refusal:
        await launch.refuse(launch.with_hint_of_line(refusal) if refusal.is_worth_waiting_for else refusal)
    if claim.has_waited:
        launch.tell("It is your turn.")
    launch.tell_terms()


def judge_unmanaged(launch: Launch, pod: Manifest) -> Lease | Refusal:
    """A GPU that we do not manage cannot be narrowed to a model or a mode, so such a limit refuses it."""

    def judge(allowance: Allowance) -> Lease | Refusal:
        cause = allowance.why_not(count_all_gpus(pod, launch.config.resources))
        if not cause and (allowance.models is not None or allowance.modes is not None):
            cause = f"{describe_limit(allowance)}, and this profile's GPUs are not known to be such."
        seconds = Refusal("limit", cause) if cause else duration_of(launch.terms.duration, allowance)
        return seconds if isinstance(seconds, Refusal) else lease_under(allowance, seconds)

    choices = accounts_for(launch.terms.account, launch.spawner.gpu_allowance(), launch.config)
    if isinstance(choices, Refusal):
        return choices
    return min(map(judge, choices), key=lambda verdict: isinstance(verdict, Refusal))


def why_no_cpu_node(pod: Manifest, cluster: WatchedCluster) -> Refusal | None:
    return _NO_CPU_NODE if _has_no_node(pod, cluster) and not may_grow(cluster.nodes or ()) else None


def _has_no_node(pod: Manifest, cluster: WatchedCluster) -> bool:
    demand = read_demand(pod["spec"])
    return cluster.nodes is not None and not any(map(demand.may_run_on, cluster.nodes))
