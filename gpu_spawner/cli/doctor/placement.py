"""Checks which pods the taints and tolerations allow onto which nodes."""

import re
from collections.abc import Iterator
from dataclasses import replace

from gpu_spawner.admission.candidates import lacks_host_ipc, why_closed
from gpu_spawner.admission.limits import unlimited
from gpu_spawner.admission.placement import off_reserved_nodes, place_on_cpu
from gpu_spawner.admission.wording import listing
from gpu_spawner.cli.doctor.findings import Finding, Severity
from gpu_spawner.cli.doctor.survey import Host, Survey, known
from gpu_spawner.cluster.nodes import Node
from gpu_spawner.cluster.pods import read_demand
from gpu_spawner.cluster.servers import PodSummary
from gpu_spawner.config.policy import RESERVATION_LABEL
from gpu_spawner.config.schema import GpuConfig
from gpu_spawner.gpus import hardware
from gpu_spawner.k8s.taints import Taint, Toleration

_SYSTEM_NAMESPACES = re.compile(
    r"(kube|openshift|gke)-.*|.*-system|nvidia(-.*)?|.*(gpu-operator|gpu-resources|node-feature-discovery).*"
)
_SYSTEM_OWNERS = {"DaemonSet", "Node", "ClusterPolicy"}
_GKE_MPS = "GKE's MPS works only in pods that share their node's IPC namespace."
_ALLOW_HOST_IPC = (
    "If users on one node may read each other's shared memory, set `pod.allow_host_ipc: true` in gpu_config. "
    "Otherwise use GKE's time-sharing."
)


def hidden_nodes(survey: Survey) -> Iterator[Finding]:
    config, site, everyone = survey.config, survey.site, unlimited(survey.config)
    nodes = [node for node in survey.gpu_nodes if not node.trouble]
    hidden = [node for node in nodes if why_closed(node, site, config, everyone)]
    severity: Severity = "error" if len(hidden) == len(nodes) and not config.pools else "warning"
    for node in hidden:
        name, reservation = (node.name,), node.labels.get(RESERVATION_LABEL)
        if not site.selects(node):
            fix = "Give them the label, or move the selector from all users' pods to the CPU profiles."
            yield Finding(severity, "Your users' node selector rules out GPU nodes.", fix, name)
        elif reservation and not any(each.name == reservation for each in config.reservations):
            if survey.has_config:
                yield Finding(
                    severity,
                    f"Nodes are reserved for {reservation}, which gpu_config lacks: nobody is offered them.",
                    f"Add it to `reservations`, or run `gpu-spawner reserve {reservation} --release`.",
                    name,
                )
        else:
            for taint in node.taints:
                if why_closed(replace(node, taints=(taint,), supplies=()), site, config, everyone):
                    yield _hiding(taint, node, severity, config)
        if lacks_host_ipc(node, config):
            yield Finding(severity, f"GPU nodes are not offered, because {_GKE_MPS}", _ALLOW_HOST_IPC, name)
    for index, pool in enumerate(config.pools):
        if pool.needs_host_ipc and not config.pod.allow_host_ipc:
            message = f"gpu_config.pools[{index}] is not offered, because {_GKE_MPS}"
            yield Finding("warning", message, _ALLOW_HOST_IPC)


def _hiding(taint: Taint, node: Node, severity: Severity, config: GpuConfig) -> Finding:
    message = f"The taint {taint} hides GPU nodes from all users."
    for each in config.reservations:
        if each.node_selector and each.toleration.tolerates(taint):
            why = f"The reservation {each.name} has a `node_selector`, and needs no taint."
            fix = f"{why} Run `gpu-spawner reserve {each.name} --release`."
            return Finding(severity, message, fix, (node.name,))
    if taint.is_lifecycle:
        fix = "Kubernetes removes it when the node is well: see `kubectl describe node NODE`."
        return Finding("warning", message, fix, (node.name,))
    fix = (
        f'To offer them, add "{taint}" to `tolerate` in gpu_config; for some groups only, to `reservations`. '
        "If your users' pods tolerate it already, say so with --tolerate."
    )
    return Finding(severity, message, fix, (node.name,))


def untainted_nodes(survey: Survey) -> Iterator[Finding]:
    homes = _cpu_homes(survey)
    # If the cluster has only GPU nodes, CPU users have to run on them.
    if survey.config.keep_cpu_tolerations or all(host.node.has_gpus for host in homes):
        return
    for node in (host.node for host in homes if host.node.supplies):
        key = hardware.usual_toleration(node.supplies[0].gpu.resource).key
        yield Finding(
            "warning",
            "GPU nodes have no taint that keeps CPU pods off, so those can take the CPU and memory that "
            "GPU servers need.",
            f"Run `kubectl taint node NODE {key}=present:NoSchedule`; in a cloud, taint the node group.",
            (node.name,),
        )


def cpu_nodes(survey: Survey) -> Iterator[Finding]:
    if _cpu_homes(survey):
        return
    message = "A server without a GPU has no node to run on"
    fix = (
        "Add a CPU node. If your users' pods tolerate its taint, say so with --tolerate. To let them onto "
        "the GPU nodes instead, give all users' pods the GPU toleration and set `keep_cpu_tolerations: true`."
    )
    if survey.has_autoscaler:
        yield Finding("warning", f"{message}, unless the autoscaler can start one.", fix)
    else:
        yield Finding(
            "error", f"{message}: each is tainted, reserved, cordoned, not ready or not selected.", fix
        )


def _cpu_homes(survey: Survey) -> list[Host]:
    """Returns the nodes on which a CPU server can run, after gpu-spawner has edited its pod."""
    hosts, config = known(survey.hosts), survey.config
    tolerations = list(survey.site.tolerations)
    if config.keep_cpu_tolerations:  # This setting implies that the site's pods have the GPU tolerations.
        own = {Toleration.of(taint) for host in hosts for taint in host.node.taints}
        tolerations += [each for each in own if _is_for_gpu_pods(each, config)]
    draft = {"spec": {"containers": [], "tolerations": [each.to_manifest() for each in tolerations]}}
    placed = off_reserved_nodes(place_on_cpu(draft, config, [host.node for host in hosts]), config)
    pod = replace(read_demand(placed["spec"]), selector=survey.site.selector)
    return [
        host
        for host in hosts
        if host.is_ready
        and host.is_in_service
        and host.node.labels.get("kubernetes.io/os") != "windows"
        and pod.may_run_on(host.node)
    ]


def gpu_tolerations(survey: Survey) -> Iterator[Finding]:
    config = survey.config
    if config.keep_cpu_tolerations:
        return
    guarded = {
        node.name
        for node in survey.gpu_nodes
        for taint in node.taints
        if taint.repels and _is_for_gpu_pods(Toleration.of(taint), config)
    }
    for pod in known(survey.pods):
        if pod.may_use_gpu(config.resources) or _belongs_on_every_node(pod):
            continue
        keys = listing(f'"{each.key}"' for each in pod.demand.tolerations if _is_for_gpu_pods(each, config))
        # Many pods tolerate every taint. That is reported only if the pod is actually on a GPU node.
        tolerates_everything = any(not each.key for each in pod.demand.tolerations)
        if not keys and not (tolerates_everything and pod.node in guarded):
            continue
        if pod.labels.get("component") == "singleuser-server":
            yield Finding(
                "warning",
                f"Users' servers without a GPU tolerate {keys or 'every taint'}, and can fill GPU nodes.",
                "Remove the toleration from `singleuser.extraTolerations` or the profile, and list a taint "
                "of your own in `tolerate`. A running server keeps it until it is restarted.",
                pods=(pod.title,),
            )
        else:
            yield Finding(
                "warning",
                "Pods that use no GPU tolerate a GPU taint, and can fill GPU nodes.",
                "Remove the toleration from their workloads, and any request for 0 GPUs, which can add it.",
                pods=(pod.title,),
            )


def _belongs_on_every_node(pod: PodSummary) -> bool:
    return bool(
        _SYSTEM_OWNERS.intersection(pod.owners)
        or _SYSTEM_NAMESPACES.fullmatch(pod.namespace)
        or pod.demand.priority_class.startswith("system-")
        or pod.labels.get("component") == "user-placeholder"
    )


def _is_for_gpu_pods(toleration: Toleration, config: GpuConfig) -> bool:
    return hardware.tolerates_gpu_taint(toleration, config.resources) or any(
        map(toleration.overlaps, config.tolerations)
    )
