"""What a pod holds and where it may run, by the scheduler's own rules."""

import re
import sys
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from gpu_spawner.cluster.annotations import CLAIM_ANNOTATION, DRA_CLAIM
from gpu_spawner.cluster.nodes import HOSTNAME_LABEL, Node
from gpu_spawner.gpus.hardware import is_dra_resource
from gpu_spawner.k8s.quantity import Amounts, parse_amounts
from gpu_spawner.k8s.selectors import Requirement, Term, preferred_terms, required_terms
from gpu_spawner.k8s.taints import Toleration

WRONG_ZONE = "volume node affinity conflict|persistentvolume's node affinity|available volume zone"
"""Matches the scheduler's messages that say a pod's storage cannot be reached from a node."""


@dataclass(frozen=True, slots=True)
class Demand:
    """What a pod needs from a node: resources, labels, tolerations and reachable volumes."""

    requests: Amounts = field(default_factory=dict)
    selector: tuple[Requirement, ...] = ()
    terms: tuple[Term, ...] = ()
    tolerations: tuple[Toleration, ...] = ()
    priority_class: str = ""
    preferred: tuple[tuple[int, Term], ...] = ()
    """The preferred node affinity terms, each with its weight."""
    volumes: tuple[tuple[Term, ...], ...] = ()
    """The node affinity terms of each volume that has any. A node must match one term of every volume."""
    beside: Amounts = field(default_factory=dict)
    """The CPU and memory in `requests` that are not the server container's: sidecars' and overhead."""

    def selects(self, node: Node) -> bool:
        # A machine that is not started yet is judged only on the labels that its pool declares.
        if pool := node.planned_by:
            return any(
                all(each.matches(node.labels) for each in requirements if each.key in pool.node_selector)
                for requirements in self._alternatives()
            )
        return all(requirement.matches(node.labels) for requirement in self.selector) and (
            not self.terms or any(term.matches(node.name, node.labels) for term in self.terms)
        )

    def can_attach_volumes_to(self, node: Node) -> bool:
        known = node.planned_by.node_selector if node.planned_by else None

        def meets(term: Term) -> bool:
            if known is None:
                return term.matches(node.name, node.labels)
            is_local = term.fields or any(each.key == HOSTNAME_LABEL for each in term.labels)
            return not is_local and all(each.matches(known) for each in term.labels if each.key in known)

        return all(any(map(meets, terms)) for terms in self.volumes)

    def may_run_on(self, node: Node) -> bool:
        if (pool := node.planned_by) and not any(set(pool.pin) <= set(each) for each in self._alternatives()):
            return False
        return (
            self.selects(node)
            and self.can_attach_volumes_to(node)
            and all(
                any(toleration.tolerates(taint) for toleration in self.tolerations)
                for taint in node.taints
                if taint.repels
            )
        )

    def score(self, node: Node) -> int:
        return sum(weight for weight, term in self.preferred if term.matches(node.name, node.labels))

    @property
    def requirements(self) -> set[Requirement]:
        """All label requirements, from the node selector and from every required term."""
        return {*self.selector, *(each for term in self.terms for each in term.labels)}

    def without(self, lifted: Collection[Requirement]) -> "Demand":
        """The demand of the same pod with these label requirements taken out."""
        terms = [
            replace(term, labels=tuple(r for r in term.labels if r not in lifted)) for term in self.terms
        ]
        takes_any_node = any(
            old.labels and not (new.labels or new.fields) for old, new in zip(self.terms, terms, strict=True)
        )
        selector = tuple(each for each in self.selector if each not in lifted)
        return replace(self, selector=selector, terms=() if takes_any_node else tuple(terms))

    def _alternatives(self) -> list[tuple[Requirement, ...]]:
        return [self.selector + term.labels for term in self.terms] or [self.selector]


@dataclass(frozen=True, slots=True)
class Priority:
    value: int = 0
    preempts: bool = True

    def yields_to(self, other: int) -> bool:
        """Whether a running pod of priority `other` keeps its place against a new pod of this priority."""
        return not self.preempts or other >= self.value


@dataclass(frozen=True, slots=True)
class Pod:
    node: str | None
    priority_class: str
    priority: Priority
    requests: Amounts
    claim_id: str | None
    waiting: Demand | None
    """The pod's demand, while it is one of gpu-spawner's pods and waits for the scheduler."""


def read_pod(manifest: Mapping[str, Any]) -> Pod | None:
    """Returns None for a finished pod, and for a pod with no node unless gpu-spawner created it."""
    metadata, spec, status = (manifest.get(part) or {} for part in ("metadata", "spec", "status"))
    if status.get("phase") in ("Succeeded", "Failed"):
        return None
    # The scheduler keeps room for a nominated pod while the pods that it preempted shut down.
    node = spec.get("nodeName") or status.get("nominatedNodeName")
    claim_id = (metadata.get("annotations") or {}).get(CLAIM_ANNOTATION)
    if not node and not claim_id:
        return None
    schedulable = not (node or metadata.get("deletionTimestamp") or _is_held_up(spec, status))
    return Pod(
        node=sys.intern(node) if node else None,
        priority_class=sys.intern(spec.get("priorityClassName") or ""),
        priority=Priority(int(spec.get("priority") or 0), spec.get("preemptionPolicy") != "Never"),
        requests=requests_of(spec, status),
        claim_id=claim_id,
        waiting=read_demand(spec) if schedulable else None,
    )


def _is_held_up(spec: Mapping[str, Any], status: Mapping[str, Any]) -> bool:
    """Whether a queue or the zone of its storage keeps the pod from taking GPUs that are free."""
    if spec.get("schedulingGates") or spec.get("schedulerName") == "yunikorn":
        return True
    return any(
        re.search(WRONG_ZONE, each.get("message") or "", re.I) for each in status.get("conditions") or ()
    )


def read_demand(spec: Mapping[str, Any]) -> Demand:
    selector = spec.get("nodeSelector") or {}
    return Demand(
        requests=requests_of(spec),
        selector=tuple(Requirement(str(key), "In", (str(value),)) for key, value in selector.items()),
        terms=tuple(map(Term.from_manifest, required_terms(spec))),
        tolerations=tuple(map(Toleration.from_manifest, spec.get("tolerations") or ())),
        priority_class=spec.get("priorityClassName") or "",
        preferred=tuple(
            (int(item.get("weight") or 0), Term.from_manifest(item.get("preference") or {}))
            for item in preferred_terms(spec)
        ),
        beside=_beside_server(spec),
    )


def server_container(spec: Mapping[str, Any]) -> dict[str, Any]:
    """The container that KubeSpawner names `notebook`, or else the first."""
    containers: list[dict[str, Any]] = spec["containers"]
    return next((each for each in containers if each.get("name") == "notebook"), containers[0])


def _beside_server(spec: Mapping[str, Any]) -> Amounts:
    others = [each for each in spec.get("containers") or () if each is not server_container(spec)]
    others += [each for each in spec.get("initContainers") or () if each.get("restartPolicy") == "Always"]
    total = sum(map(container_requests, others), Counter(parse_amounts(spec.get("overhead"))))
    return {name: total[name] for name in ("cpu", "memory") if total[name]}


def requests_of(spec: Mapping[str, Any], status: Mapping[str, Any] | None = None) -> dict[str, int]:
    """Returns the pod's peak requests, which may be during an init container or after the last one."""
    running: Counter[str] = Counter()
    peak: Counter[str] = Counter()
    for container in spec.get("initContainers") or ():
        if container.get("restartPolicy") == "Always":
            running += _held_by(container, status or {}, "initContainerStatuses")
        else:
            peak |= running + container_requests(container)
    for container in spec.get("containers") or ():
        running += _held_by(container, status or {}, "containerStatuses")
    total = peak | running
    for name, amount in _pod_level_requests(spec).items():
        total[name] = amount
    total += Counter(parse_amounts(spec.get("overhead")) | {"pods": 1})
    return {sys.intern(name): amount for name, amount in total.items()}


def _held_by(container: Mapping[str, Any], status: Mapping[str, Any], part: str) -> Counter[str]:
    """Returns what a container holds, allowing for an in-place resize.

    During a resize the scheduler counts the larger of the two sizes, or the old size if the new one can never
    fit.
    """
    asked = container_requests(container)
    state = next((each for each in status.get(part) or () if each.get("name") == container.get("name")), None)
    if not state or state.get("resources") is None:
        return asked
    sizes = (state["resources"].get("requests"), state.get("allocatedResources"))
    if sizes[0] == sizes[1] == (container.get("resources") or {}).get("requests"):
        # This shortcut covers nearly every container, and parsing is the main cost of a pod update.
        return asked
    has = Counter(parse_amounts(sizes[0])) | Counter(parse_amounts(sizes[1]))
    never_fits = any(
        (each.get("type"), each.get("reason")) == ("PodResizePending", "Infeasible")
        for each in status.get("conditions") or ()
    )
    return has if never_fits else asked | has


def _pod_level_requests(spec: Mapping[str, Any]) -> Amounts:
    """Returns pod-level requests. A pod-level limit is the request only if no container asks for it."""
    if not (resources := spec.get("resources")):
        return {}
    containers = [*(spec.get("containers") or ()), *(spec.get("initContainers") or ())]
    named = {name for container in containers for name in container_requests(container)}
    limits = {name: n for name, n in parse_amounts(resources.get("limits")).items() if name not in named}
    return limits | parse_amounts(resources.get("requests"))


def container_requests(container: Mapping[str, Any]) -> Counter[str]:
    """Returns a container's requests. As in Kubernetes, a missing request defaults to the limit."""
    resources = container.get("resources") or {}
    amounts = parse_amounts(resources.get("limits")) | parse_amounts(resources.get("requests"))
    if any(claim.get("name") == DRA_CLAIM for claim in resources.get("claims") or ()):
        # The ResourceClaim is a separate object, so its GPUs are read from the grant in the environment.
        grant = {item.get("name"): item.get("value") or "" for item in container.get("env") or ()}
        resource, count = grant.get("GPU_SPAWNER_RESOURCE", ""), grant.get("GPU_SPAWNER_COUNT", "")
        if is_dra_resource(resource) and count.isdecimal():
            amounts[resource] = int(count)
    return Counter(amounts)
