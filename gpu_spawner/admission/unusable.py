"""Explains why a GPU node offers no GPU, and what an admin can do about it."""

from collections.abc import Collection, Iterable, Sequence

from gpu_spawner.admission.wording import listing
from gpu_spawner.cluster.nodes import CORDONED, Node
from gpu_spawner.cluster.pods import Demand
from gpu_spawner.cluster.snapshot import CandidateKey, Snapshot
from gpu_spawner.gpus import hardware
from gpu_spawner.gpus.discovery import discover
from gpu_spawner.gpus.names import select_models, select_vendor

_MOST_REASONS = 3
_FOR_USERS = {CORDONED: f"{CORDONED} for maintenance"}


def remedy(node: Node) -> str | None:
    """Advice for an admin, in whole sentences. None unless a resource of the node is missing or unknown."""
    if node.unknown_resources:
        return _offering(node)
    if node.supplies or not (node.has_gpus and node.may_be_starting):
        return None
    taints = [str(taint) for taint in node.taints if taint.repels and not taint.is_lifecycle]
    tolerating = f", and that they tolerate {listing(taints)}" if taints else ""
    return f"Check that the GPU driver and the device plugin run there{tolerating}."


def _offering(node: Node) -> str | None:
    if not (resource := next(filter(hardware.may_count_cards, node.unknown_resources), None)):
        if node.supplies:  # the unknown resources describe cards that are offered, as HAMi's memory does
            return None
        return "Such parts of a card cannot be offered in the selector, but a profile can ask for them."
    if not node.supplies and (label := likely_model_label(node)):
        keys = f"`resources: {{{resource}: GPU}}` and `model_label: {label}`"
    else:
        keys = f"`resources: {{{resource}: MODEL}}`"
    return f"If {resource} counts whole GPUs, offer them with {keys} in gpu_config."


def likely_model_label(node: Node) -> str | None:
    """A label of the site's own that seems to name the node's GPU."""
    found = (key for key, value in sorted(node.labels.items()) if hardware.may_name_model(key, value))
    return next(found, None)


def why_not_offered(model: str | None, snapshot: Snapshot) -> str | None:
    """Describe, for a refusal, the GPU nodes that offer nothing and may have this model."""
    unusable = snapshot.fleet.cached(
        "unusable",
        lambda: [(node, _models_by_labels(node)) for node in snapshot.running_nodes if not node.supplies],
    )
    nodes = [node for node, models in unusable if not model or _may_have(models, model)]
    return _describe(nodes) if nodes else None


def why_away(candidates: Iterable[CandidateKey], snapshot: Snapshot) -> str:
    """Tell a waiter why none of the nodes that could serve them does so now."""
    nodes = [snapshot.fleet.by_name.get(name) for name in {name for name, _ in candidates}]
    ailing = [node for node in nodes if node and node.ailment]
    if not ailing or len(ailing) < len(nodes):
        return "No node offers such GPUs at the moment."
    return out_of_service(ailing)


def out_of_service(nodes: Collection[Node]) -> str:
    """A sentence for users about the only nodes that have some kind of GPU, all of which are unwell."""
    ailments = sorted({node.ailment or "" for node in nodes})
    which = "The only node" if len(nodes) == 1 else "Every node"
    return f"{which} with such GPUs {listing((_FOR_USERS.get(each, each) for each in ailments), 'or')}."


def why_none_works(resource: str, demand: Demand, snapshot: Snapshot) -> str | None:
    """Explain why a pending pod gets no GPU. None if it selects a healthy node that has the resource."""
    for node in snapshot.running_nodes:
        has_it = node.supplies_of(resource) or resource in node.unknown_resources
        if has_it and not node.ailment and demand.selects(node):
            return None
    if broken := [node for node in snapshot.running_nodes if node.trouble and demand.selects(node)]:
        seen = f"{_each(broken)} {listing((node.trouble or '' for node in broken), 'or')}"
        return f"No machine that suits your server has a working GPU. {seen}. If this lasts, tell your admin."
    return "No machine that suits your server has such a GPU at the moment, so it waits for one."


def _may_have(models: Collection[str], wanted: str) -> bool:
    return not models or bool(select_models(wanted, models) or select_vendor(wanted))


def _models_by_labels(node: Node) -> set[str]:
    one_of_each = dict.fromkeys(("nvidia.com/gpu", "amd.com/gpu", "gpu.intel.com/i915"), 1)
    supplies = discover(node.labels, one_of_each, {}, model_label=likely_model_label(node))
    return {supply.gpu.model for supply in supplies if supply.gpu.is_identified}


def _describe(nodes: Sequence[Node]) -> str:
    groups: dict[str, list[Node]] = {}
    for node in nodes:
        groups.setdefault(node.trouble or "", []).append(node)
    commonest = sorted(groups.items(), key=lambda item: -len(item[1]))[:_MOST_REASONS]
    seen = (f"{_each(group)} {trouble}." for trouble, group in commonest)
    remedies = dict.fromkeys(filter(None, (remedy(group[0]) for _, group in commonest)))
    return " ".join((*seen, "For your admin:", *(remedies or ["Run `gpu-spawner doctor`."])))


def _each(nodes: Sequence[Node]) -> str:
    return "One GPU node" if len(nodes) == 1 else f"Each of {len(nodes):,} GPU nodes"
